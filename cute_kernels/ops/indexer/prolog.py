"""Hidden state → the indexer's queries and their weights, and a new key in its cache."""

from typing import Any

import torch

from cute_kernels import reference
from cute_kernels.formats import INDEX_CHANNELS, ROPE
from cute_kernels.kernels.index_calls import IndexPrologCall
from cute_kernels.ops import backend, checks, rotary
from cute_kernels.ops.checks import INDICES, check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.weights import IndexWeights, unpacked
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid


def empty_index_results(x: torch.Tensor, w: IndexWeights, **_: Any) -> tuple[torch.Tensor, ...]:
    heads = (*x.shape[:-1], w.heads)
    return x.new_empty((*heads, INDEX_CHANNELS)), x.new_empty(heads, dtype=torch.float32)


@operator(results=2, fake=empty_index_results, writes=("keys",))
def index_prolog(
    x: torch.Tensor,
    cq: torch.Tensor,
    w: IndexWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    keys: IndexCache,
    *,
    positions: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Project cq [..., rank] to queries, and x [..., hidden] to their weights and to a key.

    cq is `mla_prolog`'s. So are cos, sin, `positions` and slots, but only the first 32 columns of
    a table are read. A token whose slot is outside the pool writes no key.

    Returns q [..., heads, 128] and fp32 weights [..., heads], as `select_keys` takes them.
    """
    checks.check_instance("w", w, IndexWeights)
    checks.check_instance("keys", keys, IndexCache)
    check_tensor("x", x, (w.dtype,), (..., w.hidden))
    leading = x.shape[:-1]
    check_tensor("cq", cq, (w.dtype,), (*leading, w.rank))
    checks.check_bulk("x", x)
    checks.check_bulk("cq", cq)
    table_rows = rotary.table_rows(cos, positions, leading)
    cos = rotary.checked_table("cos", cos, table_rows, ROPE).select(-2, 0)
    sin = rotary.checked_table("sin", sin, table_rows, ROPE).select(-2, 0)
    check_tensor("slots", slots, INDICES, leading)
    checks.check_writable("keys.pool", keys.pool)
    device = checks.common_device(
        x=x, cq=cq, w=w.key, cos=cos, sin=sin, slots=slots, keys=keys.pool, positions=positions
    )

    executor = backend.executor_for(device)
    if executor is None:
        q, weights, k = reference.index_prolog(
            x, cq, cos=cos, sin=sin, hadamard=keys.hadamard, positions=positions, **unpacked(w)
        )
        keys.write(slots.flatten(), k.reshape(-1, INDEX_CHANNELS))
        return q, weights

    checks.check_kernel_dtype("w", w.dtype)
    checks.check_kernel_sizes(w.key, hidden=w.hidden)
    checks.check_kernel_sizes(w.query, rank=w.rank)
    checks.check_bulk("keys.pool", keys.pool.flatten(1))
    q = executor.empty((*leading, w.heads, INDEX_CHANNELS), w.dtype)
    weights = executor.empty((*leading, w.heads), torch.float32)
    if x.numel() > 0:
        tables = {"cos": cos, "sin": sin} if positions is None else {"positions": positions}
        grid = as_token_grid(leading, x=x, cq=cq, slots=slots, **tables)
        call = IndexPrologCall(
            x=grid["x"],
            cq=grid["cq"],
            w=w,
            cos=grid.get("cos", cos[None]),
            sin=grid.get("sin", sin[None]),
            positions=grid.get("positions"),
            slots=grid["slots"],
            keys=keys,
            q=q.view(-1, w.heads, INDEX_CHANNELS),
            weights=weights.view(-1, w.heads),
        )
        backend.launch(executor, call)
    return q, weights
