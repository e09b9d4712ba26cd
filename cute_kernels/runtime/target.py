"""The GPU that kernels are compiled and scheduled for."""

import functools
from dataclasses import dataclass

import torch

ARCHITECTURES = {(10, 0): "sm_100a", (10, 3): "sm_103a"}
LARGE_CLUSTER_SHARE = 128 / 148  # of the SMs, which clusters of more than two can cover: GPCs are uneven


@dataclass(frozen=True)
class Target:
    arch: str
    sms: int


def find_blackwell() -> torch.device | None:
    """The first GPU that the kernels run on."""
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return next((gpu for gpu in gpus if torch.cuda.get_device_capability(gpu) in ARCHITECTURES), None)


@functools.cache
def target_of(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) not in ARCHITECTURES:
        raise ValueError(
            f"the tensors are on {device} ({gpu.name}, compute capability {gpu.major}.{gpu.minor}); the kernels need "
            "a B200 (10.0) or a B300 (10.3). CPU tensors run the PyTorch reference"
        )
    return Target(ARCHITECTURES[gpu.major, gpu.minor], gpu.multi_processor_count)
