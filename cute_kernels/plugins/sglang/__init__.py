"""The plugin for SGLang 1.0: `--attention-backend cute_kernels`. See docs/sglang.md.

options     the server's arguments: defaults and refusals
install     what selecting us does to a model runner
backend     SGLang's attention back end, and its form for a draft model's steps
step        a batch's block tables and lengths
grouped     grouped-query attention
latent      MLA attention, absorbed and expanded, inside SGLang's own layer
layer       the fused layer, in place of SGLang's
weights     that layer's weights, where SGLang keeps them
"""

import importlib
from typing import Any

NAME = "cute_kernels"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes. It only offers the name."""
    importlib.import_module(f"{__name__}.options").offer(_create_backend)


def _create_backend(runner: Any) -> Any:
    # That module imports SGLang's models, which only a process that runs us should pay for.
    return importlib.import_module(f"{__name__}.install").install(runner)
