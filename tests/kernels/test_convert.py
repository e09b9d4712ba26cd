"""The packed conversions that the attention kernels share, on every 4-bit and 8-bit value."""

from dataclasses import dataclass

import cutlass.cute as cute
import pytest
import torch
from cutlass import Int32

from cute_kernels.ops.backend import executor_for
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.convert import scale_pairs, widen, widen_e2m1
from cute_kernels.pipelines.memory import element_type, vector
from cute_kernels.runtime.launch import Launch
from tests.kernels.cases import BF16, DEVICE, FP16, poisoned

STORED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


@dataclass(frozen=True)
class Widen:
    dtype: torch.dtype
    name: str = "widen"

    def describe(self, arguments):
        return Launch((1, 1, 1), 32, arguments)

    def run(self, params):
        pdl.wait_for_inputs()
        lane, dtype = cute.arch.lane_idx(), element_type(self.dtype)
        for i, stored in enumerate(STORED):
            words = widen(params["codes"].load_if(lane >= 0, (lane * 2,), 2), stored, dtype)
            params["exact"].store((Int32(i), lane * 4), words)
            params["scaled"].store((Int32(i), lane * 4), scale_pairs(words, params["factor"], dtype))
        for word in (lane * 2, lane * 2 + 1):
            params["four_bit"].store((word * 4,), vector(widen_e2m1(params["codes"].load((word,)), dtype)))


@pytest.mark.also_on("sm_90a")
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_code_widens_exactly_and_scales_with_one_rounding(kernels, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    exact, scaled = (poisoned(len(STORED), 128, dtype=torch.int32) for _ in range(2))
    four_bit = poisoned(256, dtype=torch.int32)
    with kernels():
        tensors = {"codes": codes.view(torch.int32), "exact": exact, "scaled": scaled, "four_bit": four_bit}
        executor_for(DEVICE).prepare(Widen(dtype), **tensors, factor=-0.8125)()
    expected = torch.stack([codes.view(stored).to(dtype) for stored in STORED])
    torch.testing.assert_close(exact.view(dtype), expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(scaled.view(dtype), expected * -0.8125, rtol=0, atol=0, equal_nan=True)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype, device=DEVICE)
    nibbles = torch.stack([codes & 15, codes >> 4], dim=1).flatten().long()
    assert torch.equal(four_bit.view(dtype), torch.cat([magnitudes, -magnitudes])[nibbles])
