"""The settings of `--additional-config '{"cute_kernels": {...}}'`."""

from dataclasses import dataclass, fields
from typing import Self

from vllm.config import VllmConfig

from cute_kernels.ops.checks import check_choice
from cute_kernels.plugins.fused import MAX_ABSORBED_TOKENS, MAX_FUSED_TOKENS

SECTION = "cute_kernels"


@dataclass(frozen=True, kw_only=True)
class Options:
    # A request with more new tokens is a prompt, whose keys vLLM expands.
    max_absorbed_tokens: int = MAX_ABSORBED_TOKENS
    # A step with more tokens takes vLLM's own layer.
    max_fused_tokens: int = MAX_FUSED_TOKENS
    # Whose indexer DeepSeek-V3.2 and GLM-5 use. With vLLM's they keep its whole layer.
    indexer: str = SECTION

    @classmethod
    def of(cls, config: VllmConfig) -> Self:
        additional = config.additional_config
        given = additional.get(SECTION, {}) if isinstance(additional, dict) else {}
        names = [each.name for each in fields(cls)]
        if not isinstance(given, dict) or not given.keys() <= set(names):
            raise ValueError(
                f"additional_config's {SECTION} is {given!r}; it may set {', '.join(names)}"
            )
        for name, value in given.items():
            if name == "indexer":
                check_choice(name, value, (SECTION, "vllm"))
                continue
            least = 1 if name == "max_absorbed_tokens" else 0
            if type(value) is not int or value < least:
                raise ValueError(f"{name} is {value!r}; it must be an int of at least {least}")
        return cls(**given)
