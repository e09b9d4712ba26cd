"""The indexer of the models whose keys `index_prolog` and `select_keys` choose."""

from dataclasses import dataclass

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.models.fields import Fields

# The heads, and whether RoPE pairs neighbouring channels, where the config does not say.
_DEFAULTS = {"deepseek_v32": (64, False), "glm_moe_dsa": (32, True)}


@dataclass(frozen=True)
class IndexerKind:
    heads: int
    interleaved: bool
    is_shared: bool  # whether some layers have none, and attend to what the last one chose

    @classmethod
    def of(cls, config: Fields, family: str) -> "IndexerKind | None":
        """Returns None for a model that has no indexer, or one of another design."""
        if (
            family not in _DEFAULTS
            or config.size("index_head_dim", INDEX_CHANNELS) != INDEX_CHANNELS
        ):
            return None
        heads, interleaved = _DEFAULTS[family]
        return cls(
            heads=config.size("index_n_heads", heads),
            interleaved=config.flag("indexer_rope_interleave", if_absent=interleaved),
            is_shared=_has_shared_layers(config),
        )


def _has_shared_layers(config: Fields) -> bool:
    """Three fields can say so, and the first that is given counts."""
    if types := config.items("indexer_types", str):
        return "shared" in types
    if (pattern := config.get("index_topk_pattern")) is not None:
        return ("S" if isinstance(pattern, str) else "shared") in pattern
    return (config.optional_number("index_topk_freq") or 1) > 1
