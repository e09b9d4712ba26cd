"""Launches `select_keys`: the scorer and the selector, for each chunk of rows.

Lengths are on the device, so a row's scratch has room for all the keys that the block table can
name. A chunk is as many rows as fit in `SCRATCH_BYTES`.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import cutlass.cute as cute
import torch

from cute_kernels.kernels.common.indexer.config import (
    HEAD_STEP,
    MAX_HEADS,
    TILE_KEYS,
)
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import Scores
from cute_kernels.kernels.common.indexer.select import MAX_TOPK, Selector
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.kernels.index_calls import SelectCall
from cute_kernels.pipelines.integers import Divisor
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.signature import MAX_LENGTH
from cute_kernels.runtime.target import Target

# It holds a decode step of 512 tokens with room for 200,000 keys each. One row may need more.
SCRATCH_BYTES = 512 << 20


class Scorer(Kernel, Protocol):
    @property
    @abstractmethod
    def blocks_per_sm(self) -> int: ...


ScorerFactory = Callable[[Target, str, int], Scorer]  # from a format's name and the padded heads


def prepare(executor: Executor, scorer_of: ScorerFactory, call: SelectCall) -> list[Start]:
    _check_sizes(call)
    rows, topk = call.slots.shape
    if rows == 0:
        return []
    requests = _requests(executor, call)
    scorer = scorer_of(executor.target, call.keys.format, cute.round_up(call.q.shape[2], HEAD_STEP))
    selector = Selector.of(topk)

    # A later call may have a wider table, or a pool with pages.
    executor.rehearse(
        lambda dry: _prepare_scorer(dry, scorer, call, requests, _scratch(dry, 1, TILE_KEYS), 0, 1)
    )
    width = cute.round_up(requests.keys.max_length, TILE_KEYS)
    has_long_rows = requests.keys.max_length > topk
    if not has_long_rows:
        width = 0
    row_bytes = Scores.row_length(width) * torch.float32.itemsize
    chunk_rows = min(max(SCRATCH_BYTES // max(row_bytes, 1), 1), rows)
    scores = _scratch(executor, chunk_rows, width)

    starts = []
    for first in range(0, rows, chunk_rows):
        end = min(first + chunk_rows, rows)
        if has_long_rows:
            starts.append(_prepare_scorer(executor, scorer, call, requests, scores, first, end))
        select = executor.prepare(
            selector,
            scores=scores,
            requests=requests,
            slots=call.slots,
            counts=call.counts,
            first_row=first,
            rows=end - first,
            topk=topk,
            page_size=call.keys.page_size,
        )
        starts.append(select)
    return starts


def _prepare_scorer(
    executor: Executor,
    scorer: Scorer,
    call: SelectCall,
    requests: Requests,
    scores: Scores,
    first_row: int,
    end_row: int,
) -> Start:
    keys = call.keys
    if keys.pages == 0:  # a tensor map cannot be empty. No entry of the table leads to this page
        pool = executor.empty((1, *keys.pool.shape[1:]), torch.uint8)
        keys = type(keys)(pool, keys.format)
    most_tiles = (end_row - first_row) * (scores.width // TILE_KEYS)
    return executor.prepare(
        scorer,
        q=call.q,
        weights=call.weights,
        codes=keys.codes,
        scales=keys.scales.flatten(1).view(torch.int32),
        scores=scores,
        requests=requests,
        first_row=first_row,
        end_row=end_row,
        heads=call.q.shape[2],
        topk=call.slots.shape[1],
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


def _check_sizes(call: SelectCall) -> None:
    heads = call.q.shape[2]
    if heads > MAX_HEADS:
        raise ValueError(f"q has {heads} heads; the kernels take at most {MAX_HEADS}")
    topk = call.slots.shape[1]
    if topk > MAX_TOPK:
        raise ValueError(f"topk is {topk}; the kernels take at most {MAX_TOPK}")
    if refusal := Keys.refusal("keys", call.keys.page_size):
        raise ValueError(refusal)
    room = call.block_table.shape[1] * call.keys.page_size
    if room > MAX_LENGTH:
        raise ValueError(
            f"a request has room for {room} keys, and the kernels take at most {MAX_LENGTH}; "
            "pass a narrower block table"
        )
