"""The host's half of split-KV: the tile's shape, and how many teams there are of how many workers.

It goes by shapes alone, since the lengths are on the device. `split_kv.py` explains the terms.
"""

from dataclasses import dataclass

import cutlass.cute as cute

from cute_kernels.kernels.calls import AttentionCall
from cute_kernels.kernels.common.queries import Queries
from cute_kernels.runtime.signature import INT32_MAX

_MAX_TICKS = INT32_MAX // 2  # of a call. The device counts in 32 bits, and rounds the count up


@dataclass(frozen=True)
class Tiling:
    """What a kernel's worker takes on at a time."""

    keys: int  # a power of two
    # A row tile is `heads` query heads of one KV head, for each of `tokens` tokens.
    heads: int
    tokens: int
    ctas: int = 1  # of a worker: 1 or 2
    epilogue: int = 1  # what an item costs beyond its keys, in key tiles
    # A pass of so many key tiles has its epilogue hidden by loads, and so pays nothing for it.
    hiding_tiles: int = INT32_MAX
    least_ticks: int = 2  # of a team. Less work is not worth a partial result
    # The fraction of the teams that may be left out, if requests of equal length then stay whole.
    spare: float = 0.0
    workers_per_sm: int = 1
    least_busy: float = 0.9  # the fraction of the workers that whole teams must fill
    # Whether a row's result must not depend on the rest of the batch. Its keys are then never
    # split, and its key tiles start on multiples of their size. None leaves that code out.
    unsplit: bool | None = None


def heads_in_tile(heads: int, tokens: int, rows: int, short: int = 0) -> int:
    """The heads that a tile of `rows` rows should hold, to cover a request in the fewest tiles.

    For 96 heads, 4 tokens and 128 rows that is 32. Heads are cut evenly, unless another cut leaves
    a last tile of at most `short` rows, which the kernel computes more cheaply.
    """

    def cost(tile_heads: int) -> tuple[int, bool]:
        tile_tokens = rows // tile_heads
        tiles = cute.ceil_div(heads, tile_heads) * cute.ceil_div(tokens, tile_tokens)
        last_tile_rows = _in_last_tile(heads, tile_heads) * _in_last_tile(tokens, tile_tokens)
        return tiles, last_tile_rows > short

    # `min` takes the first of equals, so even cuts come before others, and large before small.
    sizes = range(min(heads, rows), 0, -1)
    candidates = [cute.ceil_div(heads, cute.ceil_div(heads, size)) for size in sizes]
    if short:
        candidates.extend(sizes)
    return min(candidates, key=cost)


def _in_last_tile(count: int, tile_size: int) -> int:
    return (count - 1) % tile_size + 1


@dataclass(frozen=True)
class SplitPlan:
    head_tiles: int  # that cover the query heads of one KV head
    team_size: int
    teams: int
    tick_keys: int  # a key tile, or several if there could be too many ticks to count


def plan_splits(
    call: AttentionCall, tiling: Tiling, queries: Queries, max_keys: int, sms: int
) -> SplitPlan:
    """Size the grid for the most work that the call's shapes allow."""
    workers = max(sms * tiling.workers_per_sm // tiling.ctas, 1)
    head_tiles = cute.ceil_div(call.group, tiling.heads)
    tiles_across_heads = call.kv_heads * head_tiles
    team_size = _team_size(
        tiles_across_heads * _min_token_tiles(call, tiling), workers, tiling.least_busy
    )

    # Each ragged request may end in a partly filled token tile, and in a partly filled pass.
    ragged_requests = queries.spans if queries.starts.given else 0
    full_token_tiles = len(call.out) * cute.ceil_div(queries.max_tokens_taken, tiling.tokens)
    row_tiles = (full_token_tiles + ragged_requests) * tiles_across_heads
    passes = cute.ceil_div(row_tiles, team_size) + ragged_requests

    tick_keys = _tick_keys(call, tiling, passes, max_keys)
    ticks = passes * (cute.ceil_div(max_keys, tick_keys) + tiling.epilogue)
    max_teams = min(workers // team_size, cute.ceil_div(ticks, tiling.least_ticks))
    return SplitPlan(
        head_tiles=head_tiles,
        team_size=team_size,
        teams=_teams(max_teams, passes, tiling.spare),
        tick_keys=tick_keys,
    )


def _min_token_tiles(call: AttentionCall, tiling: Tiling) -> int:
    """The token tiles of the shortest request, as far as the shapes tell."""
    batch, tokens = call.out.shape[:2]
    are_all_equal = batch * tokens == call.requests * call.max_seqlen_q
    return cute.ceil_div(call.max_seqlen_q, tiling.tokens) if are_all_equal else 1


def _team_size(row_tiles: int, workers: int, least_busy: float) -> int:
    """The largest team that leaves no member idle in the shortest request, and few SMs unused."""
    for size in range(min(row_tiles, workers), 1, -1):
        busy_workers = workers // size * size
        if row_tiles % size == 0 and busy_workers >= least_busy * workers:
            return size
    return 1


def _tick_keys(call: AttentionCall, tiling: Tiling, passes: int, max_keys: int) -> int:
    """The smallest power of two, from one key tile up, that keeps the ticks within `_MAX_TICKS`."""
    max_key_ticks = _MAX_TICKS // passes - tiling.epilogue
    if max_key_ticks < 1:
        batch, tokens = call.out.shape[:2]
        raise ValueError(
            f"{batch * tokens} query tokens of {call.heads} heads are too many for one call; "
            "pass fewer"
        )
    min_keys = cute.ceil_div(max_keys, max_key_ticks)
    return max(tiling.keys, 1 << (min_keys - 1).bit_length())


def _teams(max_teams: int, passes: int, spare: float) -> int:
    """Prefer a count that divides the passes, since passes of equal length then stay whole."""
    too_few = int(max_teams * (1 - spare))
    for teams in range(max_teams, too_few, -1):
        if passes % teams == 0:
            return teams
    return max_teams
