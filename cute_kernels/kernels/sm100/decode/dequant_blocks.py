"""The two converters again, for rows whose scales they apply (common/decode/slabs.py).

They fill the same stages of TMEM as dequant.py's do, one pool after the other.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest

from cute_kernels.kernels.common.decode.blocks import KeyCodes, TileReader, ValueRun
from cute_kernels.kernels.common.decode.slabs import Half
from cute_kernels.kernels.common.split_kv import Item
from cute_kernels.kernels.sm100.decode.config import TILE_KEYS
from cute_kernels.kernels.sm100.decode.cta import Cta
from cute_kernels.pipelines.loops import nonempty_range, plain_range
from cute_kernels.pipelines.memory import element_type, vector
from cute_kernels.pipelines.roles import thread_in_group
from cute_kernels.pipelines.sm100 import tmem

_HALF_COLUMNS = 32  # of TMEM, for 64 channels of K or 64 keys of V
_KEY_HALVES = (range(TILE_KEYS // 2), range(TILE_KEYS // 2, TILE_KEYS))


def convert_keys(cta: Cta, item: Item) -> None:
    _for_each_tile(cta, item, _convert_key_tile)


def convert_values(cta: Cta, item: Item) -> None:
    _for_each_tile(cta, item, _convert_value_tile)


def _for_each_tile(cta: Cta, item: Item, convert: Callable[[Cta, TileReader], None]) -> None:
    for pool_cta, piece in cta.pieces(item):
        for _ in plain_range(piece.start, piece.end, TILE_KEYS):
            with _tile_reader(pool_cta) as reader:
                convert(pool_cta, reader)


@contextmanager
def _tile_reader(cta: Cta) -> Iterator[TileReader]:
    if not cta.config.chunked.scale_words:
        yield TileReader(cta, table=None)
        return
    with cta.scales.wait() as stage:
        yield TileReader(cta, stage.address)


def _convert_key_tile(cta: Cta, reader: TileReader) -> None:
    """Thread t moves key t to TMEM lane t. Each half is read while the one before is widened."""
    halves = reader.pool.key_halves
    dtype = element_type(cta.config.dtype)

    def read(half: Half, has_arrived: bool) -> KeyCodes:
        ring = cta.raw_ring(half.slab)
        stage = ring.oldest if has_arrived else ring.peek().address
        return reader.read_key(half, stage, thread_in_group())

    ahead = read(halves[0], has_arrived=False)
    is_released = False
    with ExitStack() as held:
        for index, (half, following) in enumerate(zip_longest(halves, halves[1:])):
            codes = ahead
            slab_goes_on = following is not None and following.slab == half.slab
            if slab_goes_on:
                ahead = read(following, has_arrived=True)
            words = vector(codes.widened(dtype))
            # A slab goes back once its last half is being read, which may be a turn early.
            is_all_read = all(later.slab != half.slab for later in halves[index + 2 :])
            if is_all_read and not is_released:
                cta.raw_ring(half.slab).release()
            is_released = is_all_read and slab_goes_on

            is_second = index % 2
            if not is_second:
                column = held.enter_context(cta.keys.acquire()).address
            ends_chunk = is_second or following is None
            tmem.store(column + is_second * _HALF_COLUMNS, words, wait=bool(ends_chunk))
            if ends_chunk:
                held.close()
            if following is not None and not slab_goes_on:
                ahead = read(following, has_arrived=False)


def _convert_value_tile(cta: Cta, reader: TileReader) -> None:
    # Unrolled, the chunks' addresses would be hoisted into more registers than there are.
    reader.for_each_value_chunk(partial(_convert_value_chunk, cta), nonempty_range)


def _convert_value_chunk(cta: Cta, run: ValueRun) -> None:
    """A channel of all the tile's keys goes to a TMEM lane, 64 keys at a time."""
    dtype = element_type(cta.config.dtype)
    has_own_stages = cta.config.value_pieces == len(_KEY_HALVES)
    codes = [run.read(keys) for keys in _KEY_HALVES]
    factors = run.factors(_KEY_HALVES[0], dtype)
    with ExitStack() as held:
        for index, own_codes in enumerate(codes):
            words = [vector(each) for each in run.widened(own_codes, factors, dtype)]
            if index == 0:
                run.release()
            if index == 0 or has_own_stages:
                column = held.enter_context(cta.values.acquire()).address
            else:
                column += _HALF_COLUMNS
            tmem.store_fragments(column, words, columns=1, wait=False)
            if index == 0:  # while the stores are under way
                factors = run.factors(_KEY_HALVES[1], dtype)
            if index == 1 or has_own_stages:
                tmem.wait_for_stores()
                held.close()
