"""Decode attention with keys on M: Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ, for R = 16 or 32 query rows and 128 keys at a time.

    warps  role             takes from       gives to
    0-3    softmax          scores           weights, and the output through TMEM
    4-7    key converter    raw              keys
    8-11   value converter  raw              values
    12     loader                            query, raw
    13     QK issuer        query, keys      scores
    14     PV issuer        weights, values  the output accumulator

    ring     stages (R 16, 32)  one stage                    lives in
    query    1                  R × all channels             shared memory
    raw      11, 9              128 keys × 128 bytes         shared memory
    keys     3                  128 keys × 64 channels       TMEM, 32 columns each
    values   8, 4               128 channels × 64 keys       TMEM, 32 columns each
    scores   1                  128 keys × R, for each chunk TMEM, 5R columns
    weights  1                  128 keys × R, for each chunk shared memory
    (output)                    512 channels × R             TMEM, 4R columns

Scales never touch K or V. Each chunk has its own score accumulator and its own copy of P, and the softmax thread that
owns a key applies that key's scales to both in fp32. That is fewer multiplies, and exact for any scale.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, select_

from cute_kernels.kernels.narrow import config as budget
from cute_kernels.kernels.narrow import dequant
from cute_kernels.kernels.narrow.config import KEYS, NarrowConfig
from cute_kernels.kernels.narrow.results import Results
from cute_kernels.kernels.narrow.schedule import Item, Schedule
from cute_kernels.kernels.narrow.sliding import PagedKeys
from cute_kernels.kernels.narrow.softmax import OnlineSoftmax, scale_bias
from cute_kernels.runtime.launch import Launch, TensorMap
from pipelines import mma, pdl, tmem
from pipelines.barriers import BarrierPool, NamedBarrier
from pipelines.loops import nonempty_range
from pipelines.memory import GlobalTensor, element_type, store_shared, swizzled, vector
from pipelines.reduce import GroupReducer
from pipelines.ring import Mma, Ring, Tma, Warps
from pipelines.roles import GROUP_THREADS, GROUP_WARPS, Warpgroup, dispatch, thread_in_group
from pipelines.tma import TmaMap


@dataclass(frozen=True)
class _Params:
    queries: Mapping[str, TmaMap]  # [batch, token, head, channel]
    cache: Mapping[str, TmaMap]  # [page, row, channel]
    scales: GlobalTensor  # [page, row, scale]
    keys: PagedKeys
    schedule: Schedule
    results: Results
    logit_scale: Float32  # the softmax scale times log2(e)


@dataclass(frozen=True)
class NarrowAttention:
    name: str
    config: NarrowConfig

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        schedule, box_rows = arguments["schedule"], arguments["keys"].box_rows
        query_box = (1, schedule.box_tokens, schedule.box_heads, mma.DEPTH)
        queries = {name: TensorMap.of(q, query_box, mma.SWIZZLE) for name, q in arguments["queries"].items()}
        cache = {
            name: TensorMap.of(part, (1, box_rows, budget.CHUNK_BYTES // part.dtype.itemsize), budget.CHUNK_BYTES)
            for name, part in arguments["cache"].items()
        }
        params = {**arguments, "queries": queries, "cache": cache}
        return Launch((schedule.ctas, 1, 1), budget.THREADS, params, self.config.shared.size)

    def run(self, params: Mapping[str, Any]) -> None:
        at = self.config.shared.addresses()
        with tmem.allocated(tmem.COLUMNS, at["mailbox"]) as base:
            cta = _Cta.set_up(self.config, _Params(**params), at, base)
            pdl.let_next_kernel_start()
            pdl.wait_for_inputs()  # every role reads the lengths
            issuers = cta.for_each_item(cta.multiply_keys), cta.for_each_item(cta.multiply_values)
            groups = (
                Warpgroup(budget.SOFTMAX_REGISTERS, [cta.for_each_item(cta.softmax)]),
                Warpgroup(budget.CONVERT_REGISTERS, [cta.for_each_item(cta.convert_keys)]),
                Warpgroup(budget.CONVERT_REGISTERS, [cta.for_each_item(cta.convert_values)]),
                Warpgroup(budget.ISSUE_REGISTERS, [cta.load_all, *issuers]),
            )
            dispatch(groups, blocks_per_sm=1)


@dataclass(frozen=True)
class _Cta:
    config: NarrowConfig
    p: _Params
    query: Ring
    raw: Ring
    keys: Ring
    values: Ring
    scores: Ring
    weights: Ring
    output: Int32
    reducer: GroupReducer

    @classmethod
    def set_up(cls, config: NarrowConfig, params: _Params, at: Mapping[str, Int32], base: Int32) -> "_Cta":
        pool = BarrierPool(at["barriers"])
        column = {name: base + offset for name, offset in config.columns.items()}
        converters, in_tmem = Warps(2 * GROUP_WARPS, shared=True), Warps(GROUP_WARPS, tmem=True)
        cta = cls(
            config,
            params,
            query=Ring.create(pool, at["query"], 0, 1, Tma(), Mma()),
            raw=Ring.create(pool, at["raw"], budget.RAW_STAGE_BYTES, config.raw_stages, Tma(), converters),
            keys=Ring.create(pool, column["keys"], mma.TMEM_COLUMNS, budget.KEY_STAGES, in_tmem, Mma()),
            values=Ring.create(pool, column["values"], mma.TMEM_COLUMNS, config.value_stages, in_tmem, Mma()),
            scores=Ring.create(pool, column["scores"], 0, 1, Mma(), in_tmem),
            # Whoever holds this ring's one stage also holds the output accumulator.
            weights=Ring.create(pool, at["weights"], 0, 1, Warps(GROUP_WARPS, shared=True, tmem=True), Mma()),
            output=column["output"],
            reducer=GroupReducer(at["reducer"], NamedBarrier(1, GROUP_THREADS)),
        )
        for tensor_map in (*params.queries.values(), *params.cache.values()):
            tensor_map.prefetch()
        pool.publish(cluster=1)
        return cta

    @property
    def dtype(self) -> Any:
        return element_type(self.config.dtype)

    def for_each_item(self, work: Callable[[Item], None]) -> Callable[[], None]:
        return lambda: self._for_each_item(work)

    def _for_each_item(self, work: Callable[[Item], None]) -> None:
        schedule = self.p.schedule
        for index in nonempty_range(cute.arch.block_idx()[0], schedule.items, schedule.ctas):
            work(schedule.item(index, self.p.keys))

    def load_all(self) -> None:
        self._for_each_item(self.load)
        self.query.drain()  # the QK issuer's last commit must land before the CTA exits

    @cute.jit
    def load(self, item: cutlass.Constexpr) -> None:
        with self.query.acquire(self.config.query_bytes) as stage, cute.arch.elect_one():
            for i, (name, channel) in enumerate(self.config.query_slabs):
                corner = (item.request, item.first_token, item.first_head, channel)
                self.p.queries[name].load(corner, stage.address + i * self.config.query_slab_bytes, stage.barrier)

        first_row = cute.arch.lane_idx() * self.p.keys.box_rows  # one lane a box
        for tile in cutlass.range(item.first_tile, item.end_tile, unroll=1):
            box = self.p.keys.box(item.request, item.length, tile * KEYS + cutlass.min(first_row, KEYS))
            for chunk in self.config.chunks:
                with self.raw.acquire(budget.RAW_STAGE_BYTES) as stage:
                    if first_row < KEYS:
                        rows = stage.address + first_row * budget.CHUNK_BYTES
                        self.p.cache[chunk.source].load((box.page, box.row, chunk.first), rows, stage.barrier)

    @cute.jit
    def convert_keys(self, item: cutlass.Constexpr) -> None:
        for _ in cutlass.range(item.first_tile, item.end_tile, unroll=1):
            for chunk in self.config.chunks:
                with self.raw.wait() as raw:
                    slabs = [dequant.key_slab(raw.address, i, chunk.stored, self.dtype) for i in range(chunk.slabs)]
                for slab in slabs:
                    with self.keys.acquire() as stage:
                        tmem.store(stage.address, slab)

    @cute.jit
    def convert_values(self, item: cutlass.Constexpr) -> None:
        for _ in cutlass.range(item.first_tile, item.end_tile, unroll=1):
            for chunk in self.config.chunks:
                with self.raw.wait() as raw:
                    slabs = [dequant.value_slab(raw.address, i, self.dtype) for i in range(chunk.value_slabs)]
                for slab in slabs:
                    with self.values.acquire() as stage:
                        tmem.store_fragments(stage.address, slab)

    @cute.jit
    def multiply_keys(self, item: cutlass.Constexpr) -> None:
        rows = self.config.rows
        with self.query.wait() as query:
            for _ in cutlass.range(item.first_tile, item.end_tile, unroll=1):
                with self.scores.acquire() as scores:
                    slabs = [(i, slab) for i, chunk in enumerate(self.config.keys) for slab in range(chunk.slabs)]
                    for query_slab, (i, slab) in enumerate(slabs):
                        with self.keys.wait() as keys:
                            q = mma.KMajor(query.address + query_slab * self.config.query_slab_bytes)
                            k = mma.InTmem(keys.address)
                            mma.multiply(scores.address + i * rows, k, q, self.dtype, KEYS, rows, slab > 0)

    @cute.jit
    def multiply_values(self, item: cutlass.Constexpr) -> None:
        rows = self.config.rows
        for tile in cutlass.range(item.first_tile, item.end_tile, unroll=1):
            with self.weights.wait() as weights:
                for i, chunk in enumerate(self.config.values):
                    for slab in cutlass.range_constexpr(chunk.value_slabs):
                        with self.values.wait() as values:
                            first_key = i * KEYS + slab * mma.DEPTH
                            p = mma.NMajor(weights.address + first_key * rows * 2, rows)
                            accumulate = (tile > item.first_tile) | (slab > 0)
                            v = mma.InTmem(values.address)
                            mma.multiply(self.output + i * rows, v, p, self.dtype, 128, rows, accumulate)

    @cute.jit
    def softmax(self, item: cutlass.Constexpr) -> None:
        softmax = OnlineSoftmax.start(self.reducer, self.config.rows)
        for tile in cutlass.range(item.first_tile, item.end_tile, unroll=1):
            key = self.p.keys.key(item.request, item.length, tile * KEYS + thread_in_group())
            stored = self.p.scales.load((*key.row, 0), self.config.scales)
            scales = [Float32(select_(key.exists, scale, 0.0)) for scale in stored.to_elements()]
            first_row = select_(key.exists, self.p.schedule.first_row_seeing(item, key.position), self.config.rows)
            logits, bias = self._logits(scales, Int32(first_row)), scale_bias(scales)

            with self.weights.acquire() as weights:
                if softmax.must_raise(logits, bias):
                    softmax.raise_references(logits, bias, partial(self._rescale_output, tile > item.first_tile))
                self._write_weights(weights.address, softmax.probabilities(logits), scales)

        inverse, lse = softmax.finish()
        self.weights.drain()
        tmem.fence_after_sync()
        self.p.results.store(self.config, self.p.schedule, item, self.output, inverse, lse)
        tmem.fence_before_sync()

    def _logits(self, scales: list[Float32], first_row: Int32) -> list[Float32]:
        rows, chunks = self.config.rows, self.config.keys
        with self.scores.wait() as scores:
            parts = tmem.load([scores.address + i * rows for i in range(len(chunks))], rows)
        first, *others = (
            part * (self.p.logit_scale * chunk.scale_from(scales)) for part, chunk in zip(parts, chunks, strict=True)
        )
        logits = sum(others, first)
        return [Float32(select_(first_row <= row, logits[row], -Float32.inf)) for row in range(rows)]

    @cute.jit
    def _rescale_output(self, started: Boolean, factors: cutlass.Constexpr) -> None:
        if started:
            for i in cutlass.range(len(self.config.values), unroll=1):
                column = self.output + i * self.config.rows
                (output,) = tmem.load([column], self.config.rows)
                tmem.store(column, output * vector(factors))

    def _write_weights(self, address: Int32, probabilities: list[Float32], scales: list[Float32]) -> None:
        width = self.config.rows * 2
        for i, chunk in enumerate(self.config.values):
            tile = address + i * self.config.weight_tile_bytes
            for row in range(0, self.config.rows, 8):
                weights = vector(probabilities[row : row + 8]) * chunk.scale_from(scales)
                store_shared(swizzled(tile, thread_in_group(), row * 2, width), weights.to(self.dtype))
