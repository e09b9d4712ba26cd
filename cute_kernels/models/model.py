"""A model as a list of kinds of layer."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from cute_kernels.models import defaults
from cute_kernels.models.fields import Fields
from cute_kernels.models.kinds import Kind, kinds_of_layers
from cute_kernels.models.quantisation import Quantisation
from cute_kernels.models.rotary import Rotary
from cute_kernels.models.v4 import V4Kind

# Of a multimodal model, outermost first.
_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_MODULE_PREFIXES = ("model", "language_model.model", "model.language_model")


@dataclass(frozen=True, eq=False)
class Model:
    """The rotary embedding and the weights' formats are read when asked for: few need both."""

    family: str  # the language model's model_type, or the one that transformers runs it as
    dtype: torch.dtype  # fp16 if the config says so, and otherwise bf16
    layers: tuple[Kind | None, ...]  # None where there is no softmax attention
    outer: Fields
    text: Fields  # the language model's, over its defaults

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """From the contents of a config.json, in the layout of any version of transformers."""
        if not isinstance(config, Mapping):
            raise TypeError(
                f"config is a {type(config).__name__}; "
                "it must be a dict, such as config.to_dict() gives"
            )
        outer = Fields(config)
        text = outer
        for name in _TEXT_PARTS:
            text = text.part(name) if text.get(name) else text
        family = defaults.family_of(text.text("model_type") or outer.text("model_type"))
        # transformers gives every part the outer type.
        dtypes = (part.text(name) for part in (outer, text) for name in ("dtype", "torch_dtype"))
        is_half = next(filter(None, dtypes), "").removeprefix("torch.") in ("float16", "half")
        return cls(
            family=family,
            dtype=torch.float16 if is_half else torch.bfloat16,
            layers=kinds_of_layers(text, family),
            outer=outer,
            text=text.over(defaults.of(family)),
        )

    @property
    def kinds(self) -> list[Kind]:
        """Each once, in the order of their first layers."""
        return [kind for kind in dict.fromkeys(self.layers) if kind is not None]

    def rotary(self, layer: int = 0) -> Rotary:
        """Returns an MLA model's rotary embedding. Only DeepSeek-V4's differs between layers."""
        if isinstance(kind := self.layers[layer], V4Kind):
            return Rotary.parse_v4(self.text, is_compressed=kind.ratio > 0)
        return Rotary.parse(self.text, self.family)

    def weight_format(self, layer: int, module: str) -> str:
        """Returns the format of a projection, such as "o_proj", as `quantisation.py` names it."""
        prefixes = _MODULE_PREFIXES if self.text.path else _MODULE_PREFIXES[:1]
        names = [f"{prefix}.layers.{layer}.self_attn.{module}" for prefix in prefixes]
        return self._quantisation.format_of(names)

    @functools.cached_property
    def _quantisation(self) -> Quantisation:
        owner = self.outer if self.outer.get("quantization_config") else self.text
        return Quantisation(owner.part("quantization_config"))


def read_json(file: Path) -> dict[str, Any]:
    try:
        contents = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{file} holds a {type(contents).__name__}; it must hold a JSON object")
    return contents
