"""What the launchers of the weight-streaming kernels share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from cute_kernels.ops.checks import ALIGNMENT


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeights:
    """Weights in the layout that the kernels stream: depth innermost. They must not change while a call is running."""

    def __post_init__(self) -> None:
        # Kernels load weights before the previous kernel in the stream has finished, so packing must have finished.
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype

    def to(self, device: torch.device | str | int) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return dataclasses.replace(self, **{name: tensor.to(device=device) for name, tensor in tensors.items()})

    @property
    def _first(self) -> Any:
        return next(iter(vars(self).values()))


def packed(weight: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned, copying only if it is not."""
    weight = weight.detach().contiguous()
    return weight.clone() if weight.data_ptr() % ALIGNMENT else weight


def as_token_grid(leading: Sequence[int], **tensors: torch.Tensor) -> list[torch.Tensor]:
    """View each tensor's `leading` dimensions as the same [outer, inner], with no copy."""
    refused = ""
    for cut in range(max(len(leading), 1)):
        grid, views = (math.prod(leading[:cut]), math.prod(leading[cut:])), []
        for name, tensor in tensors.items():
            try:
                views.append(tensor.view(*grid, *tensor.shape[len(leading) :]))
            except RuntimeError:
                refused = f"{name} has shape {list(tensor.shape)} and strides {list(tensor.stride())}"
        if len(views) == len(tensors):
            return views
    raise ValueError(f"{refused}; its token dimensions must merge into at most two, so pass a contiguous tensor")


def check_kernel_sizes(weight: torch.Tensor, **sizes: int) -> None:
    """Sizes along the depth of `weight`, whose rows TMA needs aligned."""
    step = ALIGNMENT // weight.itemsize
    for name, size in sizes.items():
        if size % step or size == 0:
            raise ValueError(f"w has a {name} size of {size}; the kernels need a positive multiple of {step}")
