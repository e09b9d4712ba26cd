"""Partial results as the decode kernels leave them, in more shapes than a small call can give."""

import torch

from cute_kernels.kernels.common.merge import SplitRecord, Splits
from cute_kernels.ops.backend import executor_for
from tests.helpers.accuracy import Random
from tests.kernels.cases import DEVICE, indices, poisoned

PARTS = (2, 3, 6, 7, 16, 17, 130)  # of each row tile
TOKENS, BOX_HEADS, HEADS, CHANNELS = 34, 4, 3, 128  # each token's last row is no head
OUT_CHANNELS = 112  # the parts are padded
SMS = 44  # which gives a worker one CTA, and so several turns


class SplitTiles:
    """Each tile starts in the worker where the one before it ends."""

    def __init__(self, dtype, part_dtype=None):
        self.dtype = dtype
        random, rows, empty = Random(0, part_dtype or dtype, DEVICE), TOKENS * BOX_HEADS, [0] * 8
        self.values = [random.normal(parts, rows, CHANNELS) for parts in PARTS]
        self.lse = [random.normal(parts, rows, std=3, dtype=torch.float32) for parts in PARTS]
        records = [
            list(vars(SplitRecord(earlier, parts, TOKENS, BOX_HEADS, HEADS, batch=tile, token=0, head=0)).values())
            for tile, parts in enumerate(PARTS)
            for earlier in range(1, parts)
        ]
        self.splits = Splits(self._scratch(self.values), self._scratch(self.lse), indices([empty, *records]), 1)

    @staticmethod
    def _scratch(tiles):
        scratch, worker = poisoned(2, 1 + sum(PARTS) - len(PARTS), *tiles[0].shape[1:], dtype=tiles[0].dtype), 0
        for tile in tiles:
            scratch[1, worker], scratch[0, worker + 1 : worker + len(tile)] = tile[0], tile[1:]
            worker += len(tile) - 1
        return scratch

    def merge(self):
        """The output and the LSE, with room for the rows that are no head."""
        out = poisoned(len(PARTS), TOKENS, BOX_HEADS, OUT_CHANNELS, dtype=self.dtype)
        lse = poisoned(*out.shape[:-1], dtype=torch.float32)
        self.splits.prepare_merge(executor_for(out.device), out, lse)()
        return out, lse
