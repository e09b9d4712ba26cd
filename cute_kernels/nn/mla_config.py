"""What an MLA layer needs of a model's configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from cute_kernels.ops.checks import check_choice
from cute_kernels.reference.cache import LATENT, ROPE

# Other models use the same tensor names with more factors or no RoPE, so their names alone would load and be wrong.
MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa")
NORM_EPS = 1e-6  # of both low-rank norms in transformers, whatever rms_norm_eps says


@dataclass(frozen=True)
class MlaConfig:
    hidden: int
    rank: int | None  # of the query; None where one matrix projects it
    heads: int
    nope: int
    value: int
    topk: int | None  # how many keys a sparse model's indexer selects
    interleaved: bool  # whether the weights' rotary channels are pairs, or two halves
    frequencies: tuple[float, ...]
    rope_gain: float  # of cos and sin
    softmax_scale: float

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """From the contents of a config.json, in the layout of any version of transformers."""
        config = config.get("text_config") or config
        check_choice("the config's model_type", config.get("model_type"), MODEL_TYPES)
        for name, width in (("kv_lora_rank", LATENT), ("qk_rope_head_dim", ROPE)):
            if _size(config, name) != width:
                raise ValueError(f"the config's {name} is {config[name]}; it must be {width}")
        if config.get("is_causal") is False:
            raise ValueError("the config's is_causal is false; MlaAttention is causal")
        interleaved = config.get("rope_interleave", True)
        if not isinstance(interleaved, bool):
            raise ValueError(f"the config's rope_interleave is {interleaved!r}; it must be true or false")
        nope = _size(config, "qk_nope_head_dim")
        frequencies, rope_gain, score_gain = _rotary(config)
        return cls(
            hidden=_size(config, "hidden_size"),
            rank=None if config.get("q_lora_rank") is None else _size(config, "q_lora_rank"),
            heads=_size(config, "num_attention_heads"),
            nope=nope,
            value=_size(config, "v_head_dim"),
            topk=None if config.get("index_topk") is None else _size(config, "index_topk"),
            interleaved=interleaved,
            frequencies=tuple(frequencies.tolist()),
            rope_gain=rope_gain,
            softmax_scale=(nope + ROPE) ** -0.5 * score_gain,
        )


def _rotary(config: Mapping[str, Any]) -> tuple[torch.Tensor, float, float]:
    """RoPE's frequencies, and YaRN's factors for the rotary channels and for the scores."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {name: value for source in (config, given) for name, value in source.items() if value is not None}
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    check_choice("the config's rope_type", kind, ("default", "yarn"))
    theta, pairs = _number(rope, "rope_theta"), torch.arange(ROPE // 2, dtype=torch.float32, device="cpu")
    frequencies = 1 / theta ** (2 * pairs / ROPE)
    if kind == "default":
        return frequencies, 1.0, 1.0

    factor, trained = _number(rope, "factor"), _number(rope, "original_max_position_embeddings")
    # Pairs that turn often within the trained length keep their frequency, and those that turn rarely are slowed.
    low, high = (
        len(pairs) * math.log(trained / (2 * math.pi * _number(rope, name, turns)), theta)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    low, high = (math.floor(low), math.ceil(high)) if rope.get("truncate", True) else (low, high)
    low, high = max(low, 0), min(high, ROPE - 1)
    slowed = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    some, every = _number(rope, "mscale", 0), _number(rope, "mscale_all_dim", 0)
    rope_gain = _number(rope, "attention_factor", gain(some) / gain(every) if some and every else gain(1))
    return frequencies * (1 - slowed + slowed / factor), rope_gain, gain(every) ** 2


def _number(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = config.get(name, default)
    if value is None:
        raise ValueError(f"the config has no {name}")
    if type(value) not in (int, float) or not (0 < value < math.inf or value == default):
        raise ValueError(f"the config's {name} is {value!r}; it must be a positive number")
    return value


def _size(config: Mapping[str, Any], name: str) -> int:
    value = _number(config, name)
    if value % 1:
        raise ValueError(f"the config's {name} is {value}; it must be a whole number")
    return int(value)
