"""Quantises new keys and values to NVFP4 and scatters them to their slots.

A thread takes one block of 16 channels of K and one of V, so it needs no shuffle. The arithmetic is
that of `encoded_nvfp4` in reference/blocks.py, step for step.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Uint8, select_

from cute_kernels.formats import E2M1, NVFP4, SCALE_INTERLEAVE
from cute_kernels.kernels.calls import AppendKvCall, NewRows
from cute_kernels.kernels.common.cache_writer import CacheRow, SlotPool
from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.codes import WORD_CODES
from cute_kernels.kernels.common.optional import OptionalTensor
from cute_kernels.pipelines import floats, pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.memory import TensorArgument, vector
from cute_kernels.pipelines.quantise import divided, largest_magnitude, magnitude, rounded_to_e4m3
from cute_kernels.runtime.executor import Executor, Start
from cute_kernels.runtime.launch import Launch

THREADS = 128


class _Block(NamedTuple):
    """What one thread has loaded of K or of V."""

    head: Int32  # past the last, in a thread that only the other of K and V needs
    number: Int32  # in the head
    values: list[Float32]
    global_scale: Float32


@dataclass(frozen=True)
class _Side:
    """A kernel argument: K or V."""

    new: TensorArgument  # [outer, inner, heads, channels]
    cache: TensorArgument  # bytes [pages, page, heads, channels / 2]
    block_scales: TensorArgument  # as in `AttentionCall`
    head_scales: OptionalTensor  # [heads]
    constant_scale: Float32  # if those are not given

    @classmethod
    def of(cls, executor: Executor, rows: NewRows) -> Self:
        heads = rows.cache.shape[2]
        scales = None if rows.scale is None else rows.scale[0, 0, :, 0].expand(heads)
        return cls(
            new=rows.new,
            cache=rows.cache,
            block_scales=rows.block_scales,
            head_scales=OptionalTensor.of(executor, scales, 1, torch.float32),
            constant_scale=rows.constant_scale,
        )

    def load(self, token: Sequence[Int32], head: Int32, number: Int32, heads: Int32) -> _Block:
        loaded_head = cutlass.min(head, heads - 1)
        values = self.new.load((*token, loaded_head, number * NVFP4.channels), NVFP4.channels)
        scale = self.head_scales.load_if(True, (loaded_head,)).to(Float32)
        scale = self.head_scales.otherwise(scale, self.constant_scale)
        return _Block(head, number, list(values.to(Float32).to_elements()), scale)

    def store(self, row: CacheRow, block: _Block, tries_four: bool) -> None:
        byte, scale = _block_scale(block, tries_four)
        quotients = _quotients(block, scale)
        words = [
            codes.packed_e2m1(quotients[first : first + WORD_CODES])
            for first in range(0, NVFP4.channels, WORD_CODES)
        ]
        first_byte = block.number * E2M1.bytes_for(NVFP4.channels)
        self.cache.store_bits_if(row.is_kept, (*row.place, first_byte), vector(words))

        page, token, head = row.place
        is_interleaved = len(self.block_scales.strides) == 5
        in_page = divide(token, SCALE_INTERLEAVE) if is_interleaved else (token,)
        self.block_scales.store_bits_if(row.is_kept, (page, *in_page, head, block.number), byte)


@dataclass(frozen=True)
class AppendNvfp4:
    k_blocks: int  # in a head
    v_blocks: int
    tries_four: bool
    name: str = "append_kv_nvfp4"

    def describe(self, arguments: Mapping[str, Any]) -> Launch:
        params = dict(arguments)
        ctas = params.pop("ctas")
        _, inner, heads, _ = params["k"].new.shape
        return Launch((ctas, 1, 1), THREADS, {**params, "inner": inner, "heads": heads})

    def run(self, params: Mapping[str, Any]) -> None:
        pdl.let_next_kernel_start()
        pdl.wait_for_inputs()
        heads = params["heads"]

        # A spare thread loads what the last one does, so that no load waits for a test.
        thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        loading_thread = cutlass.min(thread, params["threads"] - 1)
        token, thread_in_token = divide(loading_thread, params["threads_per_token"])
        index = divide(token, params["inner"])
        slot = params["slots"].load(index)
        k = params["k"].load(index, *divide(thread_in_token, self.k_blocks), heads)
        v = params["v"].load(index, *divide(thread_in_token, self.v_blocks), heads)

        row = params["pool"].row_of(slot)
        has_token = thread < params["threads"]
        for side, block in ((params["k"], k), (params["v"], v)):
            own_row = row.of_head(block.head, exists=has_token & (block.head < heads))
            side.store(own_row, block, self.tries_four)


def _block_scale(block: _Block, tries_four: bool) -> tuple[Uint8, Float32]:
    """Return a block's scale as a byte and as a number."""
    for_six = divided(largest_magnitude(block.values, lanes=1), 6 * magnitude(block.global_scale))
    byte, scale = rounded_to_e4m3(for_six)
    if not tries_four:
        return byte, scale
    other_byte, other = rounded_to_e4m3(for_six * 1.5)
    is_better = _squared_error(block, other) < _squared_error(block, scale)
    return Uint8(select_(is_better, other_byte, byte)), Float32(select_(is_better, other, scale))


def _quotients(block: _Block, scale: Float32) -> list[Float32]:
    return floats.multiply(block.values, divided(Float32(1), scale * block.global_scale))


def _squared_error(block: _Block, scale: Float32) -> Float32:
    rounded = [codes.rounded_to_e2m1(codes.saturated(each)) for each in _quotients(block, scale)]
    restored = floats.multiply(floats.multiply(rounded, scale), block.global_scale)
    errors = floats.subtract(restored, block.values)
    return functools.reduce(operator.add, floats.multiply(errors, errors))


def prepare(executor: Executor, call: AppendKvCall) -> list[Start]:
    kernel = AppendNvfp4(
        k_blocks=call.k.new.shape[3] // NVFP4.channels,
        v_blocks=call.v.new.shape[3] // NVFP4.channels,
        tries_four=call.block_scale_rule == "4over6",
    )
    threads_per_token = call.k.cache.shape[2] * max(kernel.k_blocks, kernel.v_blocks)
    threads = call.slots.numel() * threads_per_token
    start = executor.prepare(
        kernel,
        k=_Side.of(executor, call.k),
        v=_Side.of(executor, call.v),
        slots=call.slots,
        pool=SlotPool.of(call.k.cache),
        threads=threads,
        threads_per_token=threads_per_token,
        ctas=cute.ceil_div(threads, THREADS),
    )
    return [start]
