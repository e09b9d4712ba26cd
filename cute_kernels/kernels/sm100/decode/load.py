"""The scale loader, which here also loads Q by TMA. See common/decode/load_scales.py."""

from functools import partial

from cutlass import if_generate

from cute_kernels.kernels.common.decode.load_scales import load_scales, look_up_first_batch
from cute_kernels.kernels.common.split_cluster import OnlyItem
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.loops import lane_after
from cute_kernels.pipelines.sm100 import mma


def load_query_and_scales(cta: Cta) -> None:
    if isinstance(cta.items, OnlyItem):
        item = cta.items.item
        _load_query(cta, item)  # first, since it needs no count of keys
        load_scales(cta, item, look_up_first_batch(cta, item))
    else:
        cta.for_each_item(_load_item)
    # The QK warp's last commit arrives on a barrier in shared memory, which must still be ours.
    cta.query.to_fill.drain()
    # All of this CTA's keys have come by now, and so have nearly all of the others'.
    for stretch in cta.params.next_weights.values():
        stretch.prefetch()


def _load_item(cta: Cta, item: Item) -> None:
    entries = look_up_first_batch(cta, item)
    if cta.params.follows_prolog is not None:
        pdl.wait_for_inputs()  # the item may have come ahead of it
    _load_query(cta, item)
    load_scales(cta, item, entries)


def _load_query(cta: Cta, item: Item) -> None:
    """Rows that the item lacks are left holding anything. They reach only their own columns."""
    config = cta.config
    schedule = cta.params.schedule
    boxes = config.query_boxes
    # TMA counts a whole box, even where it hangs over the tensor's edge.
    expected_bytes = len(boxes) * schedule.box_tokens * schedule.box_heads * mma.SWIZZLE
    lane = lane_after(item.head)  # or its addresses would hold registers through all the items
    with cta.query.to_fill.acquire(expected_bytes) as stage:
        address = stage.address + lane * config.query_box_bytes
        # Lane i loads box i, so that all of Q is asked for before most of the first keys are.
        for name, query in cta.params.queries.items():
            own = [i for i, box in enumerate(boxes) if box.part_name == name]
            channel = (lane - own[0]) * config.query_box_channels
            corner = (item.batch, item.token, item.head, channel)
            load = partial(query.load, corner, address, stage.barrier)
            if_generate((lane >= own[0]) & (lane <= own[-1]), load)
