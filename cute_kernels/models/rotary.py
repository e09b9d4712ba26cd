"""An MLA model's rotary embedding: plain or YaRN."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from cute_kernels.formats import LATENT, ROPE
from cute_kernels.models.fields import Fields

_THETA = 10_000.0
# The other families rotate pairs, whatever rope_interleave says.
_READS_INTERLEAVE = ("deepseek_v3", "glm4_moe_lite")


@dataclass(frozen=True)
class Rotary:
    interleaved: bool  # whether the weights' rotary channels are pairs, or two halves
    frequencies: tuple[float, ...]
    gain: float = 1.0  # of cos and sin
    score_gain: float = 1.0  # of the softmax's scale

    @classmethod
    def parse(cls, config: Fields, family: str) -> Self:
        says_interleaved = config.flag("rope_interleave", if_absent=True)
        interleaved = says_interleaved or family not in _READS_INTERLEAVE
        outer = {"rope_theta": _THETA}
        for name in ("rope_theta", "partial_rotary_factor"):
            if name in config:
                outer[name] = config.get(name)
        part = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.part(part).over(outer)
        if rope.number("partial_rotary_factor", 1) != 1:
            raise rope.wrong("partial_rotary_factor", f"1, since all {ROPE} rotary channels turn")
        return cls._of(config, rope, interleaved)

    @classmethod
    def parse_v4(cls, config: Fields, is_compressed: bool) -> Self:
        """DeepSeek-V4's layers with compressed keys have a base of their own, and any YaRN."""
        given = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        if given.get("main") and given.get("compress"):  # as transformers saves it
            rope = given.part("compress" if is_compressed else "main")
            if rope.number("partial_rotary_factor", ROPE / LATENT) != ROPE / LATENT:
                raise rope.wrong("partial_rotary_factor", str(ROPE / LATENT))
        elif is_compressed:
            rope = given.over({"attention_factor": 1.0})
            rope = rope.under({"rope_theta": config.number("compress_rope_theta")})
        else:
            rope = Fields({"rope_theta": config.get("rope_theta")}, config.path)
        return replace(cls._of(config, rope, interleaved=True), score_gain=1.0)

    @classmethod
    def _of(cls, config: Fields, rope: Fields, interleaved: bool) -> Self:
        theta = rope.number("rope_theta")
        if theta <= 1:
            raise rope.wrong("rope_theta", "more than 1")

        pairs = torch.arange(ROPE // 2, dtype=torch.float32, device="cpu")
        frequencies = 1 / theta ** (2 * pairs / ROPE)
        type_name = rope.first_given("rope_type", "type")
        kind = rope.text(type_name)
        # With a factor and no type, transformers drops the factor. That is never what the config's
        # author meant.
        if kind == "default" or not (kind or rope.get("factor")):
            return cls(interleaved, tuple(frequencies.tolist()))
        if kind != "yarn":
            raise rope.wrong(type_name, "'default' or 'yarn'")

        longest = config.number("max_position_embeddings")
        trained = config.number(
            "original_max_position_embeddings",
            rope.number("original_max_position_embeddings", longest),
        )
        factor = rope.number("factor", longest / trained if "factor" in rope else None)
        slowed = _slowed(rope, pairs, theta, trained)
        frequencies = frequencies * (1 - slowed + slowed / factor)
        gain, score_gain = _gains(rope, factor)
        return cls(interleaved, tuple(frequencies.tolist()), gain, score_gain)


def _slowed(rope: Fields, pairs: torch.Tensor, theta: float, trained: float) -> torch.Tensor:
    """Returns 0 for a pair that turns often within the trained length, and 1 if it turns rarely."""

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(trained / (2 * math.pi * times), theta)

    low = pair_that_turns(rope.optional_number("beta_fast") or 32)
    high = pair_that_turns(rope.optional_number("beta_slow") or 1)
    if rope.flag("truncate", if_absent=True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, ROPE - 1)
    return ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)


def _gains(rope: Fields, factor: float) -> tuple[float, float]:
    """YaRN's factors for the rotary channels and for the scores."""

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    rotary = rope.optional_number("mscale")
    whole = rope.optional_number("mscale_all_dim")
    implied = gain(rotary) / gain(whole) if rotary and whole else gain(1)
    return rope.number("attention_factor", implied), gain(whole or 0) ** 2
