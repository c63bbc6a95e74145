"""Commands that need no scans."""

from slicewise.cli.arguments import add_out, new_parser
from slicewise.cli.printing import print_run, print_table
from slicewise.runs.config import read_yaml, shipped, summary


def demo(args: list[str]) -> None:
    parser = new_parser("demo")
    add_out(parser, "The run folder; by default a new one in runs/.", required=False)
    parser.add_argument(
        "--bids",
        action="store_true",
        help="Only write the tutorial's BIDS folders of phantoms, by default into phantoms/.",
    )
    given = parser.parse_args(args)

    from slicewise.workflows.demo import demo, write_tutorial_data

    if given.bids:
        known, new = write_tutorial_data(given.out or "phantoms", overwrite=given.overwrite)
        return print(f"Synthetic heads with labels: {known}\nNew ones to predict: {new}")

    from slicewise.runs.run_folder import default_folder

    out = given.out or default_folder("demo")
    print_run(demo(out, overwrite=given.overwrite), out)


def recipes(args: list[str]) -> None:
    new_parser("recipes").parse_args(args)
    configs = shipped()
    models = {name: path for name, path in configs.items() if "model" in read_yaml(path)}
    overlays = {name: path for name, path in configs.items() if name not in models}
    kinds = {"recipe": models, "overlay": overlays, "sweep": shipped("sweeps")}
    print_table(
        ("Name", "Kind", "What it is"),
        (
            (name, kind, summary(path))
            for kind, paths in kinds.items()
            for name, path in paths.items()
        ),
    )


def doctor(args: list[str]) -> int:
    parser = new_parser("doctor")
    parser.add_argument("--device", default="auto", help="The device to check, such as cuda:1.")
    given = parser.parse_args(args)

    from slicewise.workflows.doctor import builds, check_device, problems
    from slicewise_core.devices import choose_device

    print_table(("Part", "Found"), builds().items())
    for problem in (found := problems()):
        print(f"Problem: {problem}")
    device = choose_device(given.device)
    if device.type == "cpu" and given.device == "auto":
        print("Device: cpu. With no GPU there is nothing to compare; --device cpu runs the checks.")
        return int(bool(found))
    print(f"Checking {device} against the CPU, on synthetic phantoms:")
    checks = []
    for check in check_device(device):
        outcome = f"FAILED: {check.fault}" if check.fault else "ok"
        difference = "" if check.difference is None else f" (difference {check.difference:.0e})"
        print(f"  {check.name:<30}{outcome}{difference}", flush=True)
        checks.append(check)
    failed = sum(bool(check.fault) for check in checks)
    print(f"{len(checks) - failed} of {len(checks)} checks passed.")
    return int(bool(found or failed))


def cache(args: list[str]) -> None:
    from slicewise_core.data.cache import Cache

    parser = new_parser("cache")
    parser.add_argument("--clear", action="store_true", help="Empty it.")
    store = Cache()
    if parser.parse_args(args).clear:
        store.clear()
    print(f"{store.folder}: {store.size() / 1e6:,.1f} MB of at most {store.limit / 1e9:g} GB")


def fetch(args: list[str]) -> None:
    from slicewise.workflows.fetch import PUBLIC_SETS, fetch

    parser = new_parser("fetch")
    parser.add_argument("name", nargs="?", help="The set; leave it out to list them.")
    parser.add_argument("--out", type=str | None, help="A new folder; by default data/NAME.")
    given = parser.parse_args(args)
    if not given.name:
        rows = ((name, each.content, each.licence) for name, each in PUBLIC_SETS.items())
        return print_table(("Name", "Content", "Licence"), rows)
    fetched = fetch(given.name, given.out or f"data/{given.name}")
    print(f"Credit: {fetched.credit}\nLicence: {fetched.licence}\nPage: {fetched.page}")
    print(f"Use it with --data.source {fetched.source}")
