"""`mla_prolog` and `index_prolog` as one operator, so that they can share launches."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from cute_kernels.kernels.calls import IndexedPrologCall, PrologCall
from cute_kernels.kernels.index_calls import IndexPrologCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.indexer.prolog import empty_index_results, index_prolog
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.prolog import empty_results, mla_prolog
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights
from cute_kernels.ops.registry import operator
from cute_kernels.ops.token_grid import as_token_grid


def _fake(
    x: torch.Tensor,
    w: MlaPrologWeights,
    index_w: IndexWeights,
    q_scale: torch.Tensor | float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, ...]:
    return *empty_results(x, w, q_scale), *empty_index_results(x, index_w)


@operator(results=5, fake=_fake, writes=("cache", "keys"))
def indexed_prolog(
    x: torch.Tensor,
    w: MlaPrologWeights,
    index_w: IndexWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache: MlaCache,
    keys: IndexCache,
    *,
    index_cos: torch.Tensor | None = None,
    index_sin: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    rope_order: str = "halves",
    q_scale: torch.Tensor | float | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns `mla_prolog`'s q_nope, q_rope and cq, and then `index_prolog`'s q and weights.

    The indexer takes cos and sin too, unless it is given tables of its own.
    """
    checks.check_instance("x", x, torch.Tensor)
    checks.check_instance("w", w, MlaPrologWeights)
    checks.check_instance("index_w", index_w, IndexWeights)
    if (index_w.dtype, index_w.hidden, index_w.rank) != (w.dtype, w.hidden, w.rank):
        raise ValueError(
            f"index_w is for {index_w.dtype} rows of {index_w.hidden} and a rank of "
            f"{index_w.rank}; w is for {w.dtype}, {w.hidden} and {w.rank}"
        )
    if (index_cos is None) != (index_sin is None):
        raise ValueError("only one of index_cos and index_sin was given; give both or neither")
    tables = (cos, sin) if index_cos is None else (index_cos, index_sin)

    def index(cq: torch.Tensor) -> Any:
        return inspect.unwrap(index_prolog)(
            x, cq, index_w, *tables, slots, keys, positions=positions
        )

    if backend.find_executor(x.device) is None:
        # The reference writes the cache as it goes, so the indexer's checks must come ahead of it.
        with backend.only_checking():
            index(empty_results(x, w, q_scale)[2])

    with backend.collecting() as calls:
        options = {"positions": positions, "rope_order": rope_order, "q_scale": q_scale}
        q_nope, q_rope, cq = inspect.unwrap(mla_prolog)(x, w, cos, sin, slots, cache, **options)
        q, weights = index(cq)
    if calls:
        executor = backend.executor_for(x.device)
        assert executor is not None
        first, second = cast(tuple[PrologCall, IndexPrologCall], calls)
        backend.launch(executor, _joined(first, second, x.shape[:-1]))
    return q_nope, q_rope, cq, q, weights


def _joined(
    prolog: PrologCall, index: IndexPrologCall, leading: Sequence[int]
) -> IndexedPrologCall:
    """Put both on one grid of tokens. Their own differ if only one has tables that broadcast."""
    if prolog.x.shape == index.x.shape:
        return IndexedPrologCall(prolog, index)
    tensors = {
        "x": prolog.x,
        "slots": prolog.slots,
        "cos": prolog.cos,
        "sin": prolog.sin,
        "cq": index.cq,
        "index_cos": index.cos,
        "index_sin": index.sin,
    }
    as_given = {name: each.view(*leading, *each.shape[2:]) for name, each in tensors.items()}
    x, slots, cos, sin, cq, index_cos, index_sin = as_token_grid(leading, **as_given).values()
    return IndexedPrologCall(
        replace(prolog, x=x, slots=slots, cos=cos, sin=sin),
        replace(index, x=x, slots=slots, cq=cq, cos=index_cos, sin=index_sin),
    )
