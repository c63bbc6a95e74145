"""Models that the transformers library saved, as timm's models of the same layers.

That library is no dependency, since torchmetrics imports it wherever it is installed, which slows
every command. This way a repository's own code cannot run either.
"""

import re
from typing import Any

import torch
from torch import Tensor

_FAMILIES = ("resnet", "convnext", "vit", "dinov2", "dinov2_with_registers")
# Settings that timm's models do not follow, with the only value that they then match.
_FIXED = {
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "use_swiglu_ffn": False,
    "embedding_size": 64,
}
# Applied in order, each to the result of those before.
_RENAMES: tuple[tuple[str, Any], ...] = (
    (rf"^({'|'.join(_FAMILIES)})\.", ""),
    # ResNet
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (
        r"^encoder\.stages\.(\d+)\.layers\.(\d+)\.(?=layer\.|shortcut)",
        lambda found: f"layer{int(found[1]) + 1}.{found[2]}.",
    ),
    (r"layer\.(\d)\.convolution", lambda found: f"conv{int(found[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda found: f"bn{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    # ViT and DINOv2
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.(?=\w+_token)", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    # ConvNeXt
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^encoder\.(stages\.\d+)\.layers", r"\1.blocks"),
    (r"^encoder\.(stages\.\d+)\.downsampling_layer", r"\1.downsample"),
    (r"dwconv", "conv_dw"),
    (r"pwconv", "mlp.fc"),
    (r"layer_scale_parameter", "gamma"),
    (r"layernorm", "norm"),
)


def timm_architecture(config: dict[str, Any]) -> dict[str, Any]:
    """Return timm's `name` and `arguments` for the content of a config.json of transformers."""
    family = config.get("model_type")
    if family not in _FAMILIES or "auto_map" in config:
        kind = "code of its own" if "auto_map" in config else f"the type {family}"
        raise ValueError(
            f"The model has {kind}. Slicewise reads any model in timm's format, and these in that "
            f"of transformers: {', '.join(_FAMILIES)}."
        )
    for key, value in (_FIXED | {"hidden_act": "relu" if family == "resnet" else "gelu"}).items():
        if config.get(key, value) != value:
            raise ValueError(f"A {family} with {key} = {config[key]} has no match in timm.")
    try:
        name, arguments = _layers(config)
    except KeyError as error:
        raise ValueError(f"The model's config.json lacks {error}.") from error
    arguments["in_chans"] = config.get("num_channels", 3)
    return {"name": name, "arguments": arguments, "converted": True}


def _layers(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    family = config["model_type"]
    if family == "resnet":
        name, expansion = ("resnet18", 1) if config["layer_type"] == "basic" else ("resnet50", 4)
        widths = [width // expansion for width in config["hidden_sizes"]]
        return name, {"layers": config["depths"], "channels": widths}
    if family == "convnext":
        sizes = {"depths": config["depths"], "dims": config["hidden_sizes"]}
        return "convnext_tiny", sizes | {"patch_size": config["patch_size"]}
    width = config["hidden_size"]
    arguments = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "mlp_ratio": config["intermediate_size"] / width
        if family == "vit"
        else config["mlp_ratio"],
    }
    if family == "dinov2_with_registers":
        registers = {"reg_tokens": config["num_register_tokens"]}
        return "vit_small_patch14_reg4_dinov2", arguments | registers
    return "vit_base_patch16_224" if family == "vit" else "vit_small_patch14_dinov2", arguments


def timm_weights(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give weights that transformers saved the names of timm, and drop their classifier."""
    weights = {}
    for key, value in saved.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(("classifier.", "pooler.")):
            weights[key] = value
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    if "stem.0.weight" in weights:
        return {re.sub(r"^norm", "head.norm", key): value for key, value in weights.items()}
    return weights
