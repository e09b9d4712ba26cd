"""Launches `select_keys`: the scorer and the selector, for each chunk of rows.

Lengths are on the device, so a row's scratch has room for all the keys that the block table can
name. A chunk is as many rows as fit in `SCRATCH_BYTES`.

`score_keys` is one launch of the scorer, with no scratch.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import cutlass.cute as cute
import torch

from cute_kernels.formats import INDEX_CHANNELS
from cute_kernels.kernels.common.gemm.plan import as_bytes
from cute_kernels.kernels.common.indexer.config import (
    HEAD_STEP,
    MAX_HEADS,
    TILE_KEYS,
)
from cute_kernels.kernels.common.indexer.given_rows import GivenRows, GivenScores
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import Scores
from cute_kernels.kernels.common.indexer.select import MAX_TOPK, Selector
from cute_kernels.kernels.common.indexer.team import CLUSTER_CTAS
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.index_calls import SCRATCH_BYTES, ScoreCall, SelectCall
from cute_kernels.pipelines.integers import Divisor
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.signature import MAX_LENGTH
from cute_kernels.runtime.target import Target

_SMALL_TOPK = 512  # up to which a CTA's team has only one warp for each scheduler
_CLUSTERS_AN_SM = 2  # whose warps seldom wait for each other's issue slots


class Scorer(Kernel, Protocol):
    @property
    @abstractmethod
    def blocks_per_sm(self) -> int: ...


# From the keys' format, the padded heads, and the bits of a query's channel.
ScorerFactory = Callable[[Target, str, int, int], Scorer]


def prepare(executor: Executor, scorer_of: ScorerFactory, call: SelectCall) -> list[Start]:
    _check_sizes(call)
    rows, topk = call.slots.shape
    if topk > MAX_TOPK:
        raise ValueError(f"topk is {topk}; the kernels take at most {MAX_TOPK}")
    if rows == 0:
        return []
    requests = _requests(executor, call)

    def prepare_selector(
        executor: Executor, selector: Selector, scores: Scores, chunk: range
    ) -> Start:
        return executor.prepare(
            selector,
            scores=scores,
            requests=requests,
            slots=call.slots,
            counts=call.counts,
            first_row=chunk.start,
            rows=len(chunk),
            follows_scorer=int(scores.width > 0),
            topk=topk,
            page_size=call.keys.page_size,
        )

    # A later call may have other rows, a wider table, or a pool with pages.
    def rehearse(dry: Executor) -> None:
        scores = _scratch(dry, 1, TILE_KEYS)
        _prepare_scorer(dry, scorer_of, call, requests, scores, range(1))
        for selector in (Selector.of(topk), _selector(dry.target, topk, rows=1)):
            prepare_selector(dry, selector, scores, range(1))

    executor.rehearse(rehearse)
    width = cute.round_up(requests.keys.max_length, TILE_KEYS)
    has_long_rows = requests.keys.max_length > topk
    if not has_long_rows:
        width = 0
    row_bytes = Scores.row_length(width) * torch.float32.itemsize
    chunk_rows = min(max(SCRATCH_BYTES // max(row_bytes, 1), 1), rows)
    scores = _scratch(executor, chunk_rows, width)

    starts = []
    for first in range(0, rows, chunk_rows):
        chunk = range(first, min(first + chunk_rows, rows))
        selector = Selector.of(topk)
        if has_long_rows:
            starts.append(_prepare_scorer(executor, scorer_of, call, requests, scores, chunk))
            selector = _selector(executor.target, topk, len(chunk))
        starts.append(prepare_selector(executor, selector, scores, chunk))
    return starts


def _selector(target: Target, topk: int, rows: int) -> Selector:
    """Return the faster selector for so many rows with scores."""
    has_idle_sms = rows <= _CLUSTERS_AN_SM * target.clusters_of(CLUSTER_CTAS)
    return Selector.on_a_cluster() if has_idle_sms and topk > _SMALL_TOPK else Selector.of(topk)


def prepare_scores(executor: Executor, scorer_of: ScorerFactory, call: ScoreCall) -> list[Start]:
    _check_sizes(call)
    batch, tokens, width = call.scores.shape
    width = min(width, call.block_table.shape[1] * call.keys.page_size)
    if batch * tokens * width == 0:
        return []
    keys = Keys.of(executor, call.keys.pool, call.block_table, None, None, max_box_rows=TILE_KEYS)
    rows = GivenRows(
        keys=replace(keys, max_length=width),
        lengths=call.lengths,
        requests=OptionalTensor.of(executor, call.requests, rank=1, dtype=torch.int32),
        rows=batch * tokens,
        inner=Divisor.of(tokens),
    )
    scores = GivenScores(call.scores, call.lengths, inner=rows.inner, width=width)
    return [_prepare_scorer(executor, scorer_of, call, rows, scores, range(rows.rows))]


def _prepare_scorer(
    executor: Executor,
    scorer_of: ScorerFactory,
    call: SelectCall | ScoreCall,
    requests: Requests | GivenRows,
    scores: Scores | GivenScores,
    rows: range,
) -> Start:
    keys = call.keys
    heads, row_length = call.q.shape[2:]
    query_bits = 8 * call.q.itemsize * row_length // INDEX_CHANNELS
    scorer = scorer_of(executor.target, keys.format, cute.round_up(heads, HEAD_STEP), query_bits)
    if keys.pages == 0:  # a tensor map cannot be empty. No entry of the table leads to this page
        pool = executor.empty((1, *keys.pool.shape[1:]), torch.uint8)
        keys = type(keys)(pool, keys.format)
    most_tiles = len(rows) * cute.ceil_div(scores.width, TILE_KEYS)
    return executor.prepare(
        scorer,
        q=as_bytes(call.q),
        q_scales=call.q_scales if isinstance(call, ScoreCall) else None,
        weights=call.weights,
        codes=keys.codes,
        scales=keys.scales.flatten(1).view(torch.int32),
        scores=scores,
        requests=requests,
        first_row=rows.start,
        end_row=rows.stop,
        heads=heads,
        topk=call.slots.shape[1] if isinstance(call, SelectCall) else 0,
        box_bits=requests.keys.box_rows.bit_length() - 1,
        ctas=Divisor.of(min(executor.target.sms * scorer.blocks_per_sm, most_tiles)),
    )


def _scratch(executor: Executor, rows: int, width: int) -> Scores:
    values = executor.empty((rows if width else 1, Scores.row_length(width) or 1), torch.float32)
    return Scores(values, width)


def _requests(executor: Executor, call: SelectCall) -> Requests:
    def or_placeholder(tensor: torch.Tensor) -> torch.Tensor:
        """An empty tensor has no address. Nothing reads what stands in for it."""
        if tensor.numel():
            return tensor
        return executor.empty((1,) * tensor.ndim, tensor.dtype)

    table = or_placeholder(call.block_table)
    lengths = or_placeholder(call.seq_lens)
    keys = Keys.of(executor, call.keys.pool, table, lengths, None, max_box_rows=TILE_KEYS)
    return Requests(
        keys=replace(keys, max_length=call.block_table.shape[1] * call.keys.page_size),
        starts=OptionalTensor.of(executor, call.cu_seqlens_q, rank=1, dtype=torch.int32),
        count=len(call.seq_lens),
        rows=len(call.slots),
        inner=Divisor.of(call.q.shape[1]),
    )


def _check_sizes(call: SelectCall | ScoreCall) -> None:
    heads = call.q.shape[2]
    if heads > MAX_HEADS:
        raise ValueError(f"q has {heads} heads; the kernels take at most {MAX_HEADS}")
    if refusal := Keys.refusal("keys", call.keys.page_size):
        raise ValueError(refusal)
    room = call.block_table.shape[1] * call.keys.page_size
    if room > MAX_LENGTH:
        raise ValueError(
            f"a request has room for {room} keys, and the kernels take at most {MAX_LENGTH}; "
            "pass a narrower block table"
        )
