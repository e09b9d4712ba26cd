"""The two warps that load by TMA. Both ask L2 for their boxes ahead of the loads.

Constant weights do not depend on the previous kernel, so their loader makes no PDL wait. It fills
its ring and prefetches beyond it, which keeps HBM busy from one launch to the next.
"""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Int32, if_generate, select_

from cute_kernels.kernels.common.gemm.config import CHAIN_SLAB, SLAB, Input
from cute_kernels.kernels.common.gemm.cta import CtaWork, GemmCta, WeightTile
from cute_kernels.pipelines import pdl
from cute_kernels.pipelines.integers import divide
from cute_kernels.pipelines.loops import plain_range
from cute_kernels.pipelines.memory import Registers


def load_weights(cta: GemmCta) -> None:
    if not cta.config.constant_weights:
        # The previous kernel may be writing them, so until it ends they are only prefetched.
        _prefetch_first_slabs(cta)
        pdl.wait_for_inputs()

    batch = cta.config.prefetching.batch
    boxes_loaded = Registers.holding(Int32(0))
    first_item = cta.first_item_work(cta.side)
    # The loop over items is traced once, so `position` counts within an item.
    for position, work in enumerate(cta.all_work(cta.side)):
        for tiles in work.passes():
            for slab in work.slabs():
                for tile in tiles:
                    _load_weight_box(cta, work, tile, slab)
                count = boxes_loaded.get()[0] + len(tiles)
                boxes_loaded.set(count)
                if not work.product.chained:
                    ends_batch = (count >= batch) & ((count & (batch - 1)) < len(tiles))
                    in_whole_batches = count & -batch
                    keep_ahead = partial(_keep_ahead, cta, first_item, position, in_whole_batches)
                    if_generate(ends_batch, keep_ahead)
    if cta.config.holds_next_kernel:
        pdl.wait_for_inputs()
    elif cta.operator.schedule.hurries_next is not None:
        if_generate(cta.operator.schedule.hurries_next == 0, cta.weights.drain)
    pdl.let_next_kernel_start_if(cta.operator.schedule.overlaps_next != 0)


def _load_weight_box(cta: GemmCta, work: CtaWork, tile: WeightTile, slab: Int32) -> None:
    with cta.weights.acquire(tile.product.rows * SLAB) as stage, cute.arch.elect_one():
        corner = _weight_corner(cta, work, tile, slab)
        # Weights that are dequantised stay this CTA's own business until they are in TMEM.
        is_the_pairs = cta.config.pair and not cta.config.dequantised
        tile.product.weights.load(corner, stage.address, stage.barrier, is_the_pairs)


def _prefetch_first_slabs(cta: GemmCta) -> None:
    """Ask L2 for the start of the first tile of weights, with a lane for each slab."""
    work = cta.first_item_work(cta.side)[0]
    slab = work.first_slab + cute.arch.lane_idx()
    corner = _weight_corner(cta, work, work.tiles_of_pass(0)[0], slab)
    end = cutlass.min(work.end_slab, work.first_slab + cta.config.prefetching.ahead)
    if_generate(slab < end, partial(work.product.weights.prefetch_box, corner))


def _keep_ahead(cta: GemmCta, first_item: list[CtaWork], position: int, loaded: Int32) -> None:
    """Keep the first item's boxes coming into L2, well ahead of the ring."""
    ahead = cta.config.prefetching.ahead
    batch = cta.config.prefetching.batch
    # The first batch asks for the whole lead, and later ones only for its far end.
    skipped = Int32(select_(loaded == batch, 0, ahead - batch))
    boxes = _prefetch_weights(cta, first_item, loaded, skipped, from_position=position)

    if cta.config.holds_next_kernel:
        return
    # Any sooner, and the next kernel's weights would compete with these.
    schedule = cta.operator.schedule
    all_are_asked_for = loaded + ahead >= boxes
    is_only_item = schedule.items == schedule.clusters
    is_wanted = schedule.overlaps_next != 0
    if schedule.hurries_next is not None:
        is_wanted &= schedule.hurries_next != 0
    pdl.let_next_kernel_start_if(all_are_asked_for & is_only_item & is_wanted)


def _prefetch_weights(
    cta: GemmCta,
    item_work: list[CtaWork],
    first_box: int | Int32,
    skipped: int | Int32 = 0,
    from_position: int = 0,
) -> Int32:
    """Ask L2 for a lead of boxes from `first_box` on, less the `skipped`. Returns the item's count.

    Boxes are numbered in the order of their loads: by work, pass, slab, and joined product. The
    work before `from_position` is known to be loaded, and gets no code.
    """
    lane = cute.arch.lane_idx()
    boxes_so_far = 0
    requests = []
    for position, work in enumerate(item_work):
        slabs = work.end_slab - work.first_slab
        box = first_box + lane - boxes_so_far
        boxes = work.tiles * slabs * len(work.products)
        boxes_so_far += boxes
        if position < from_position:
            continue

        slab, product_index = divide(box, len(work.products))
        pass_index = 0
        if work.tiles > 1:
            pass_index, slab = divide(slab, slabs)
        for i, tile in enumerate(work.tiles_of_pass(pass_index)):
            corner = _weight_corner(cta, work, tile, work.first_slab + slab)
            is_own = (box >= 0) & (box < boxes) & (product_index == i)
            requests.append((is_own, partial(tile.product.weights.prefetch_box, corner)))

    # Each lane has found a box. They take turns, so that no CTA's last box gets into HBM's queue
    # ahead of another's first.
    turns = cutlass.min(boxes_so_far - first_box, cta.config.prefetching.ahead)
    for turn in plain_range(skipped, turns):
        for is_own, prefetch in requests:
            if_generate(is_own & (lane == turn), prefetch)
    return boxes_so_far


def load_activations(cta: GemmCta) -> None:
    config = cta.config
    if config.input is Input.MERGED:
        return
    if config.input is Input.COMPUTED:
        # There is nothing to load, and HBM would idle until the input warps are done.
        _prefetch_second_item(cta)
        return

    _prefetch_activations(cta)
    if config.input is Input.QUANTISED:
        pdl.wait_for_inputs()
        # The weights' ring cannot move until the tokens' scales are known. The earlier kernel has
        # no more use for L2 now, so double the weight loader's lead.
        asked_for = config.prefetching.batch + config.prefetching.ahead
        _prefetch_weights(cta, cta.first_item_work(side=0), asked_for)

    ring = cta.activations if config.input is Input.LOADED else cta.raw
    for work in cta.all_work(cta.side):
        activations = work.product.activations
        if activations is None:
            continue
        size = activations.stage_bytes(config, cta.operator.schedule)
        for _ in work.passes():
            for slab in work.slabs():
                with ring.acquire(size) as stage, cute.arch.elect_one():
                    if config.input is Input.LOADED:
                        # As late as can be, so that only the first load is left to do after it.
                        pdl.wait_for_inputs()
                    corner = _token_corner(work, slab)
                    activations.load(config, cta.operator.schedule, corner, stage)
    cta.operator.after_activations()


def _prefetch_second_item(cta: GemmCta) -> None:
    schedule = cta.operator.schedule
    second = schedule.first_item(cta.config.cluster) + schedule.clusters
    item_work = list(cta.item_work(second, side=0))
    skipped = Int32(select_(second < schedule.items, 0, cta.config.prefetching.ahead))
    _prefetch_weights(cta, item_work, first_box=0, skipped=skipped)


def _prefetch_activations(cta: GemmCta) -> None:
    """Ask L2 for the first product's activations, with a lane for each slab."""
    work = cta.first_item_work(cta.side)[0]
    slab = work.first_slab + cute.arch.lane_idx()
    assert work.product.activations is not None
    prefetch = partial(work.product.activations.prefetch, cta.config, _token_corner(work, slab))
    if_generate(slab < work.end_slab, prefetch)


def _weight_corner(cta: GemmCta, work: CtaWork, tile: WeightTile, slab: Int32) -> tuple[Int32, ...]:
    channel = slab * work.slab_channels
    if cta.config.transposed_chain and work.product.chained:
        return tile.product.head, divide(tile.first_row, CHAIN_SLAB)[0], channel, Int32(0)
    if cta.config.transposed:
        return tile.product.head, channel, tile.first_row
    return tile.product.head, tile.first_row, channel


def _token_corner(work: CtaWork, slab: Int32) -> tuple[Int32, ...]:
    outer, inner = work.item.corner
    return outer, inner, work.product.activation_head, slab * work.slab_channels
