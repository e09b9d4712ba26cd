"""Triton widens e2m1 with the same `cvt` as our kernels, so its order of nibbles holds the checker's."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tests.witnesses.trial import Answer
from tests.witnesses.triton_launch import compile_trial

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@gluon.jit
def widen(codes, y):
    packed = gl.load(codes + gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0])))
    values = gl.fp4_to_fp(packed, y.dtype.element_ty, axis=0)
    gl.store(y + gl.arange(0, 1024, values.type.layout), values)


@pytest.mark.parametrize("dtype, pairs", [(torch.float16, "f16x2"), (torch.bfloat16, "bf16x2")])
def test_tritons_widening_gives_the_low_nibble_first(dtype, pairs):
    codes = torch.arange(512) % 256
    expected = VALUES[torch.stack([codes & 15, codes >> 4], dim=1).flatten()].to(dtype)
    y = torch.empty_like(expected)
    trial = compile_trial(widen, {"codes": codes.to(torch.uint8), "y": y}, {}, [Answer(y, expected)])
    assert f"cvt.rn.{pairs}.e2m1x2" in trial.ptx
    trial.run()
    assert trial.is_right()
