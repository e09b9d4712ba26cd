"""The GPU that kernels are compiled and scheduled for."""

import functools
import os
from dataclasses import dataclass, field

import torch

from cute_kernels.pipelines.architectures import BY_NAME, Architecture, Feature

ARCHITECTURES = {each.capability: name for name, each in BY_NAME.items()}
# The fraction of the SMs that clusters of more than two CTAs can cover. A cluster lies within one
# GPC, and GPCs are uneven.
LARGE_CLUSTER_FRACTION = 128 / 148
BACKEND_SWITCH = "CUTE_KERNELS_BACKEND"


def _asks_for_warp_mma() -> bool:
    asked = os.environ.get(BACKEND_SWITCH)
    if asked and asked != "warp_mma":
        raise ValueError(
            f"{BACKEND_SWITCH} is {asked!r}; "
            "it must be 'warp_mma', or unset for each GPU's own kernels"
        )
    return bool(asked)


@dataclass(frozen=True)
class Target:
    arch: str
    sms: int
    # Whether to use `mma.sync` even on a GPU that has tcgen05, as a cross-check.
    forces_warp_mma: bool = field(default_factory=_asks_for_warp_mma)
    # False where the launches go to a checker, and need not keep clear of the driver's faults.
    has_driver: bool = True

    @property
    def architecture(self) -> Architecture:
        return BY_NAME[self.arch]

    def has(self, feature: Feature) -> bool:
        return feature in self.architecture.features

    def clusters_of(self, ctas: int) -> int:
        """Return how many clusters of this size run at once, with an SM for each CTA."""
        usable_sms = round(self.sms * LARGE_CLUSTER_FRACTION) if ctas > 2 else self.sms
        return usable_sms // ctas

    @property
    def stages_small_views(self) -> bool:
        """Every Blackwell GPU has the fault that ops/small_views.py describes."""
        return self.has_driver and self.architecture.capability >= (10, 0)

    @property
    def backend(self) -> str:
        """The folder of `kernels` whose kernels run here."""
        return "sm100" if self.has(Feature.TCGEN05) and not self.forces_warp_mma else "warp_mma"


B200 = Target("sm_100a", sms=148, forces_warp_mma=False)


def find_gpu() -> torch.device | None:
    """Return the first GPU that the kernels can run on."""
    for index in range(torch.cuda.device_count()):
        gpu = torch.device("cuda", index)
        if torch.cuda.get_device_capability(gpu) in ARCHITECTURES:
            return gpu
    return None


find_blackwell = find_gpu  # its name in the examples of version 0.1, which users have copied


@functools.cache
def target_of(device: torch.device) -> Target:
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) not in ARCHITECTURES:
        known = "; ".join(
            f"{each.gpus} ({each.capability[0]}.{each.capability[1]})" for each in BY_NAME.values()
        )
        raise ValueError(
            f"the tensors are on {device} "
            f"({gpu.name}, compute capability {gpu.major}.{gpu.minor}); "
            f"the kernels need one of {known}. CPU tensors run the PyTorch reference"
        )
    return Target(ARCHITECTURES[gpu.major, gpu.minor], gpu.multi_processor_count)
