"""Matrix products that Triton compiled for Blackwell give right answers in ptxcheck."""

import pytest
import torch
import triton
import triton.language as tl

from tests.witnesses.triton_launch import Tiles, launch


@triton.jit
def matmul(
    a,
    b,
    c,
    depth,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    SPECIALISE: tl.constexpr,
):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), c.dtype)
    for k in tl.range(0, depth, K, warp_specialize=SPECIALISE):
        a_tile = a.load([k, row]).T if A_T else a.load([row, k])
        b_tile = b.load([column, k]).T if B_T else b.load([k, column])
        total = tl.dot(a_tile, b_tile, total, out_dtype=c.dtype)
    c.store([row, column], total)


CASES = [
    # dtype, tile M, N, K, A stored transposed, B stored transposed, warp-specialised
    (torch.bfloat16, 128, 16, 64, False, True, False),
    (torch.bfloat16, 128, 16, 64, False, False, False),
    (torch.float16, 128, 32, 64, False, False, True),
    (torch.float16, 64, 64, 64, False, True, False),
    (torch.bfloat16, 64, 128, 32, True, False, False),
    (torch.float16, 128, 256, 16, True, True, False),
    (torch.float8_e4m3fn, 128, 64, 128, False, True, True),
    (torch.float8_e5m2, 128, 64, 64, False, False, False),
    (torch.int8, 128, 32, 128, False, True, False),
    (torch.float32, 128, 32, 32, False, True, False),
]


@pytest.mark.parametrize("dtype, m, n, k, a_t, b_t, specialise", CASES, ids=str)
def test_product_of_small_integers_is_exact(dtype, m, n, k, a_t, b_t, specialise):
    rows, columns, depth = 2 * m - 16, 2 * n, 7 * k + 16  # ragged edges, and enough steps to wrap Triton's ring
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, shape, generator=generator) for shape in ((rows, depth), (depth, columns)))
    c = torch.full((rows, columns), -1, dtype=torch.int32 if dtype is torch.int8 else torch.float32)
    arguments = {
        "a": Tiles(a.T.contiguous().to(dtype), [k, m]) if a_t else Tiles(a.to(dtype), [m, k]),
        "b": Tiles(b.T.contiguous().to(dtype), [n, k]) if b_t else Tiles(b.to(dtype), [k, n]),
        "c": Tiles(c, [m, n]),
        "depth": depth,
    }
    record = launch(
        matmul, (2, 2), arguments, {"M": m, "N": n, "K": k, "A_T": a_t, "B_T": b_t, "SPECIALISE": specialise}
    )

    assert any(form.startswith("tcgen05.mma") for form in record.forms)
    assert torch.equal(c.long(), a @ b)
