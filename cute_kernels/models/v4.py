"""DeepSeek-V4's layers: a sliding window, and in most of them compressed keys beside it."""

from dataclasses import dataclass
from typing import Self

from cute_kernels.formats import INDEX_CHANNELS, LATENT, ROPE
from cute_kernels.models.fields import Fields

FAMILY = "deepseek_v4"

# Entries of `layer_types`.
_WINDOW_ONLY = "sliding_attention"
_INDEXED = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"

_RATIOS = {_WINDOW_ONLY: 0, _INDEXED: 4, _HEAVY: 128}
_OLD_RATIO_FIELDS = {_INDEXED: "compress_rate_csa", _HEAVY: "compress_rate_hca"}


@dataclass(frozen=True)
class V4Kind:
    hidden: int
    rank: int  # of the query
    heads: int
    groups: int  # of heads, each with an output matrix of its own
    output_rank: int  # of one group
    window: int
    ratio: int = 0  # tokens to a compressed key, or 0 if the layer has only its window
    topk: int | None = None  # how many compressed keys its indexer selects. None is all of them
    index_heads: int | None = None

    @property
    def overlaps(self) -> bool:
        """Whether a compressed key also draws on the group of tokens before its own."""
        return self.topk is not None

    @classmethod
    def of(cls, config: Fields, layer_type: str) -> Self:
        if layer_type not in _RATIOS:
            raise ValueError(f"DeepSeek-V4's types of layer are {', '.join(_RATIOS)}")
        _check_widths(config)
        heads = config.size("num_attention_heads")
        groups = config.size("o_groups")
        if heads % groups:
            raise config.wrong("o_groups", f"a divisor of the {heads} heads")
        is_indexed = layer_type == _INDEXED
        if is_indexed and config.size("index_head_dim") != INDEX_CHANNELS:
            raise config.wrong("index_head_dim", str(INDEX_CHANNELS))
        return cls(
            hidden=config.size("hidden_size"),
            rank=config.size("q_lora_rank"),
            heads=heads,
            groups=groups,
            output_rank=config.size("o_lora_rank"),
            window=config.size("sliding_window"),
            ratio=_ratio(config, layer_type),
            topk=config.size("index_topk") if is_indexed else None,
            index_heads=config.size("index_n_heads") if is_indexed else None,
        )


def refuse_later_versions(config: Fields, family: str) -> None:
    """V4.1 has most of V4's fields and tensors, so it would otherwise be read, and wrongly."""
    if family.startswith(f"{FAMILY}1") or config.get("kv_source_layer_ids") is not None:
        raise ValueError(
            "the config is DeepSeek-V4.1's, whose layers share compressed keys and are not "
            "supported; sparse_mla and the drop-ins do read its caches"
        )


def layer_types(config: Fields, count: int) -> list[str]:
    """For a config that lists none, as the published ones do not."""
    ratios = config.items("compress_ratios", int)
    if not ratios:
        return [_INDEXED if index > 1 and index % 2 else _HEAVY for index in range(count)]
    by_ratio = {ratio: layer_type for layer_type, ratio in _RATIOS.items()}
    if len(ratios) < count or not set(ratios) <= set(by_ratio):
        raise config.wrong("compress_ratios", f"one of {list(by_ratio)} for each of {count} layers")
    return [by_ratio[ratio] for ratio in ratios[:count]]  # any more are a draft model's


def _ratio(config: Fields, layer_type: str) -> int:
    if layer_type == _WINDOW_ONLY:
        return 0
    listed = config.part("compress_rates").size(layer_type, if_null=_RATIOS[layer_type])
    return config.size(_OLD_RATIO_FIELDS[layer_type], if_null=listed)


def _check_widths(config: Fields) -> None:
    for name, wanted in (("head_dim", LATENT), ("num_key_value_heads", 1)):
        if config.size(name) != wanted:
            raise config.wrong(name, str(wanted))
    if config.get("partial_rotary_factor") is None:
        if config.size("qk_rope_head_dim", if_null=ROPE) != ROPE:
            raise config.wrong("qk_rope_head_dim", str(ROPE))
    elif config.number("partial_rotary_factor") != ROPE / LATENT:
        raise config.wrong("partial_rotary_factor", str(ROPE / LATENT))
