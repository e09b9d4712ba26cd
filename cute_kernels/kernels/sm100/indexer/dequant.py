"""The converter warps. They bring in an item's queries, and then widen any 4-bit keys."""

from cutlass import Int32, if_generate

from cute_kernels.kernels.common.indexer import codes
from cute_kernels.kernels.common.indexer.config import TILE_KEYS
from cute_kernels.kernels.common.indexer.cta import Item
from cute_kernels.kernels.common.indexer.query import stage_queries
from cute_kernels.kernels.sm100.indexer.cta import KEY_COLUMNS, Cta
from cute_kernels.pipelines.loops import nonempty_range
from cute_kernels.pipelines.memory import WORD_BYTES, load_shared, swizzled, vector
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.sm100 import tmem


def convert(cta: Cta) -> None:
    cta.for_each_item(_convert_item)
    # The release of the last queries is the MMA warp's last commit. It must land before the exit.
    cta.queries.drain()


def _convert_item(cta: Cta, item: Item) -> None:
    with cta.queries.acquire() as stage:
        stage_queries(cta, item, stage.address)
    if cta.config.is_4_bit:
        for _ in nonempty_range(item.start, item.end, TILE_KEYS):
            _widen_tile(cta, item)


def _widen_tile(cta: Cta, item: Item) -> None:
    """Thread t scales key t, and stores it in TMEM lane t."""
    assert cta.keys is not None
    format = cta.config.format
    key = thread_in_group()
    group_bytes = format.element.bytes_for(format.group)

    with cta.scales.wait() as stage:
        scales = cta.key_scales(stage.address, key).word
    if_generate(cta.config.passes(item.tokens) > 1, cta.scales.skip)
    with cta.raw_keys.wait() as stage:
        addresses = [
            swizzled(stage.address, key, byte, format.code_bytes)
            for byte in range(0, format.code_bytes, group_bytes)
        ]
        groups = [load_shared(at, Int32, group_bytes // WORD_BYTES) for at in addresses]

    with cta.keys.acquire() as stage:
        for group, words in enumerate(groups):
            scale = codes.stored_scale(scales, format, group)
            widened = [
                codes.widened_e2m1(each, scale).to_elements() for each in words.to_elements()
            ]
            # This is the order that the queries' channels were given.
            ordered = [word for same_pair in zip(*widened, strict=True) for word in same_pair]
            column = stage.address + group * (KEY_COLUMNS // format.groups)
            tmem.store(column, vector(ordered), wait=group == format.groups - 1)
