"""Configs as plain data: finding shipped ones, merging them, and setting dotted keys."""

import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from slicewise_core.errors import SlicewiseError
from slicewise_core.settings import parse_value

Config = dict[str, Any]
# A shipped config's name, a YAML file or its content; or several of them, merged in order.
ConfigSource = str | Path | Config | Sequence[str | Path | Config]

SECTIONS = (
    *("seed_everything", "model", "data", "operating_point"),
    *("trainer", "optimizer", "lr_scheduler", "wandb"),
)

_CLASS_SETTINGS = (
    r"optimizer|lr_scheduler|model(\.members\.[^.]+)*(\.(extractor|selector|tuning\.loss))?"
)


class MergedConfig(Config):
    """A config that knows the `files` it was read from, so that no command replaces one."""

    files: tuple[Path, ...] = ()


yaml.SafeDumper.add_representer(MergedConfig, yaml.SafeDumper.represent_dict)


def config_files(config: Config) -> tuple[Path, ...]:
    """Return the YAML files that a config was read from."""
    return config.files if isinstance(config, MergedConfig) else ()


def shipped(folder: str = "") -> dict[str, Path]:
    """The YAML files that come with Slicewise, by name."""
    paths = Path(str(files("slicewise.configs")), folder).glob("*.yaml")
    return {path.stem: path for path in sorted(paths, key=lambda path: path.stem)}


def summary(path: Path) -> str:
    """A shipped config's first line, which says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def locate(name: str | Path, folder: str = "") -> Path:
    known = shipped(folder)
    if name in known:
        return known[str(name)]
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    raise SlicewiseError(f"{name} is neither a file nor one of: {', '.join(known)}.")


def read_yaml(path: Path) -> Config:
    try:
        content = parse_value(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, SlicewiseError) as error:
        raise SlicewiseError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SlicewiseError(f"{path} must hold a mapping of settings.")
    return content


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def load_config(
    sources: ConfigSource,
    source: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Config:
    """Merge configs and settings. The command line and Python both come through here.

    Args:
        sources: Shipped configs' names, YAML files or their content. Later ones win.
        source: The scans, as `data.source`.
        settings: Dotted keys and their values, which win over all configs.
    """
    config = MergedConfig(seed_everything=0, data={}, operating_point={}, trainer={}, wandb={})
    for each in [sources] if isinstance(sources, str | Path | dict) else sources:
        config.files += config_files(each) if isinstance(each, dict) else (locate(each),)
        config |= _merge(config, each if isinstance(each, dict) else read_yaml(locate(each)))
    if source is not None:
        config["data"]["source"] = str(source)
    for key, value in (settings or {}).items():
        set_option(config, key, value)
    if unknown := set(config) - set(SECTIONS):
        raise SlicewiseError(
            f"Unknown section {min(unknown)!r}; a config has {', '.join(SECTIONS)}."
        )
    return config


def _merge(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return _copied(update)
    if "class_path" in base and not {"class_path", "init_args", "dict_kwargs"} & set(update):
        update = {"init_args": update}
    if update.get("class_path", base.get("class_path")) != base.get("class_path"):
        return _copied(update)
    return base | {key: _merge(base.get(key), value) for key, value in update.items()}


def _copied(value: Any) -> Any:
    """Copy mappings and lists. An object, such as a callback, stays the caller's own."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def set_option(config: Config, key: str, value: Any) -> None:
    """Set a dotted key. `init_args` may be left out, and a list takes an index or a class's name.

    >>> config = {"steps": [{"class_path": "sklearn.svm.SVC"}]}
    >>> set_option(config, "steps.SVC.C", 3)
    >>> config["steps"][0]["init_args"]
    {'C': 3}
    """
    *parents, last = key.split(".")
    node: Any = config
    for part in parents:
        node, place = _find(node, part, key)
        if isinstance(node, dict) and node.get(place) is None:
            node[place] = {}
        node = node[place]
    node, place = _find(node, last, key)
    old = node.get(place) if isinstance(node, dict) else node[place]
    names_class = re.fullmatch(_CLASS_SETTINGS, key.replace("init_args.", ""))
    if isinstance(value, str) and (names_class or (isinstance(old, dict) and "class_path" in old)):
        value = {"class_path": value}
    if place == "class_path" and value != old:
        node.pop("init_args", None)
    node[place] = _merge(old, value)


def _find(node: Any, part: str, key: str) -> tuple[Any, Any]:
    """The container that `part` addresses, and the place in it."""
    if isinstance(node, dict):
        if "class_path" in node and part not in ("class_path", "init_args", "dict_kwargs"):
            node = node.setdefault("init_args", {})
        return node, part
    for index, item in enumerate(node if isinstance(node, list) else ()):
        class_path = item.get("class_path", "") if isinstance(item, dict) else ""
        if part in (str(index), class_path.rpartition(".")[2]):
            return node, index
    raise SlicewiseError(f"Cannot set {key}: there is no {part!r} in that place.")
