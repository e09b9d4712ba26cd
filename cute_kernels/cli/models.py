"""A preset's name or a model's config → the layers that one rank runs."""

import dataclasses
from pathlib import Path
from typing import Any

from cute_kernels.bench.layers import KV_CACHES, GqaLayer, Layer, MlaLayer, TwoPoolLayer
from cute_kernels.formats import FORMATS, LATENT, ROPE
from cute_kernels.models import GqaKind, IndexerKind, MlaKind, Model, V4Kind, read_json
from cute_kernels.models.quantisation import FORMATS as WEIGHT_FORMATS
from cute_kernels.models.quantisation import PLAIN
from cute_kernels.ops.checks import check_choice

PRESETS: dict[str, Layer] = {
    "deepseek-v3": MlaLayer(7168, 1536, 128, weights="fp8-blocks"),
    "deepseek-v3.2": MlaLayer(7168, 1536, 128, topk=2048, index_heads=64, weights="fp8-blocks"),
    "deepseek-v4-flash": TwoPoolLayer(index_heads=64),
    "deepseek-v4.1-flash": TwoPoolLayer(cache="mxfp8_ds_v41", extra_cache="nvfp4_ds_v41"),
    "kimi-k2": MlaLayer(7168, 1536, 64, weights="fp8-blocks"),
    "glm-5": MlaLayer(6144, 2048, 64, nope=192, value=256, topk=2048, index_heads=32),
    "glm-4.5": GqaLayer(96, 8, hidden=5120, weights="int8"),
    "llama-3-8b": GqaLayer(32, 8),
    "llama-3-70b": GqaLayer(64, 8),
    "gpt-oss": GqaLayer(64, 8, head_dim=64, sinks=True),
}
_KINDS = {MlaLayer: "an MLA", GqaLayer: "a grouped-query", TwoPoolLayer: "a DeepSeek-V4"}


def layers_of(model: str, ranks: int = 1, **options: Any) -> dict[str, Layer]:
    """Returns each different layer once, by a name for messages.

    `options` are a layer's fields, or None to keep the model's own.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if model in PRESETS:
        whole = {model: PRESETS[model]}
    else:
        whole = _from_config(_read(model), given.get("weights"))
    shards = {}
    for name, layer in whole.items():
        try:
            shards[name] = _shard(layer, ranks, given)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return shards


def _shard(layer: Layer, ranks: int, given: dict[str, Any]) -> Layer:
    is_mla = not isinstance(layer, GqaLayer)
    for name in given.keys() - vars(layer).keys():
        raise ValueError(f"--{name.replace('_', '-')} is not for {_KINDS[type(layer)]} model")
    check_choice("--cache", given.get("cache", layer.cache), FORMATS if is_mla else KV_CACHES)
    if layer.heads % ranks:
        raise ValueError(f"--tp is {ranks}; it must divide the model's {layer.heads} heads")
    if isinstance(layer, GqaLayer):
        if max(layer.kv_heads, ranks) % min(layer.kv_heads, ranks):
            raise ValueError(
                f"--tp is {ranks}; "
                f"it must divide the {layer.kv_heads} KV heads, or be a multiple of that"
            )
        given = given | {"kv_heads": max(layer.kv_heads // ranks, 1)}
    return dataclasses.replace(layer, heads=layer.heads // ranks, **given)


def _read(model: str) -> Model:
    path = Path(model).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(
            f"{path} is not a local config.json or its folder, nor one of {', '.join(PRESETS)}"
        )
    return Model.parse(read_json(path))


def _from_config(model: Model, weights: str | None) -> dict[str, Layer]:
    places: dict[Layer, list[int]] = {}
    for index, kind in enumerate(model.layers):
        if isinstance(kind, GqaKind):
            places.setdefault(_gqa_layer(model, index, kind), []).append(index)
        elif isinstance(kind, MlaKind):
            places.setdefault(_mla_layer(model, index, kind, weights), []).append(index)
        elif isinstance(kind, V4Kind):
            places.setdefault(_v4_layer(model, kind), []).append(index)
    return {
        f"layer {first}" + (f" and {len(others)} like it" if others else ""): layer
        for layer, (first, *others) in places.items()
    }


def _gqa_layer(model: Model, index: int, kind: GqaKind) -> GqaLayer:
    layer = GqaLayer(
        heads=kind.heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        value_dim=None if kind.value_dim == kind.head_dim else kind.value_dim,
        softcap=kind.softcap,
        sinks=kind.sinks,
        dtype=model.dtype,
    )
    if model.family != "glm4_moe":
        return layer
    # This family's projection is ours if it is int8. Any other is the engine's, so its format does
    # not matter.
    formats = (model.weight_format(index, module) for module in ("q_proj", "k_proj", "v_proj"))
    weights = "int8" if all(format == "int8" for format in formats) else PLAIN
    return dataclasses.replace(layer, hidden=model.text.size("hidden_size"), weights=weights)


def _v4_layer(model: Model, kind: V4Kind) -> TwoPoolLayer:
    """Its projections are not ours, and only an indexer's kernels depend on the count of keys."""
    layer = TwoPoolLayer(heads=kind.heads, window=kind.window, dtype=model.dtype)
    return dataclasses.replace(layer, topk=kind.topk or layer.topk, index_heads=kind.index_heads)


def _mla_layer(model: Model, index: int, kind: MlaKind, weights: str | None) -> MlaLayer:
    """As `nn.MlaAttention` packs it."""
    if kind.widths != (LATENT, ROPE):  # the projections are then the engine's
        sizes: dict[str, Any] = {
            "heads": kind.heads,
            "nope": kind.nope,
            "value": kind.value,
            "topk": kind.topk,
        }
        return MlaLayer(**sizes, dtype=model.dtype, cache="fp8", widths=kind.widths)

    def format_of(module: str) -> str:
        format = weights or model.weight_format(index, module)
        if format not in WEIGHT_FORMATS:
            raise ValueError(
                f"layer {index}: the quantization_config makes {module} {format}, "
                f"which is not among the kernels' {', '.join(WEIGHT_FORMATS)}; "
                "pass --weights with what the attention's weights will be in memory"
            )
        return format

    down = format_of("kv_a_proj_with_mqa")
    if kind.rank is not None and format_of("q_a_proj") != down:
        down = PLAIN  # they are one product, so both are widened
    up = format_of("q_proj" if kind.rank is None else "q_b_proj")
    formats = (down, up, format_of("o_proj"))
    indexer = IndexerKind.of(model.text, model.family)
    return MlaLayer(
        hidden=kind.hidden,
        rank=kind.rank or kind.hidden,  # with none, an identity stands in for q_a_proj
        heads=kind.heads,
        nope=kind.nope,
        value=kind.value,
        topk=kind.topk,
        index_heads=indexer.heads if indexer and kind.rank else None,
        gate=kind.gate,
        dtype=model.dtype,
        weights=down if len(set(formats)) == 1 else formats,
    )
