"""The two loader warps. Their loops are in common/decode/load.py and load_scales.py."""

import cutlass.cute as cute

from cute_kernels.kernels.common.decode.load import load_cache
from cute_kernels.kernels.common.decode.load_scales import load_scales, look_up_first_batch
from cute_kernels.kernels.common.loader import LoadMethod
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.warp_mma.decode.cta import Cta


def load_cache_and_wait(cta: Cta) -> None:
    load_cache(cta)
    if cta.config.load_method is LoadMethod.COPY:
        # The warp's last arrivals come only when its copies land, so it may not exit before.
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


def load_item_scales(cta: Cta, item: Item) -> None:
    load_scales(cta, item, look_up_first_batch(cta, item))
