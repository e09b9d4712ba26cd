"""Helpers that the Gluon witnesses share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def offsets(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """Of a row-major tile."""
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def write(pointer, tile):
    gl.store(pointer + offsets(tile.shape[0], tile.shape[1], tile.type.layout), tile)


def by_rows(element_bytes, row_bytes, ctas=()):
    """Four warps, each thread with 16 bytes of a row at a time. `ctas` is Gluon's `cga_layout`."""
    across = min(row_bytes // 16, 4)
    return gl.BlockedLayout([1, 16 // element_bytes], [32 // across, across], [4, 1], [1, 0], list(ctas))
