"""Calls of the indexer's scorer and selector."""

import torch

from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import Indexer
from cute_kernels.kernels.common.indexer.requests import Requests
from cute_kernels.kernels.common.indexer.scores import FAN, Scores, level_start
from cute_kernels.kernels.common.indexer.select import Selector
from cute_kernels.kernels.common.paging import Keys
from cute_kernels.ops.backend import executor_for
from cute_kernels.pipelines.integers import Divisor
from scripts.workloads.tensors import random


def select(format: str, tokens: list[int], lengths: list[int]) -> object:
    call = Indexer(heads=32, topk=40, cache=format).select_keys(
        Inputs("cpu"), Batch(len(tokens), keys=max(lengths), shorter_by=0)
    )
    given = {"q": random(sum(tokens), 32, 128), "weights": random(sum(tokens), 32, dtype=torch.float32)}
    starts = torch.tensor([0, *tokens]).cumsum(0).int()
    return call.with_arguments(**given, seq_lens=torch.tensor(lengths).int(), cu_seqlens_q=starts)()


def select_among_ties() -> object:
    """Each row repeats one page after its first. One is so long that the selector makes a level of maxima."""
    call = Indexer(heads=32, topk=40).select_keys(Inputs("cpu"), Batch(3, keys=64))
    table = torch.tensor([[0] + [1] * 519, [1] + [0] * 519, [2] + [0] * 519]).int()
    return call.with_arguments(block_table=table, seq_lens=torch.tensor([33_000, 900, 900]).int())()


def select_on_clusters(lengths: list[int], levels: int) -> object:
    """The selector alone, since scoring so many keys would take long. Scores take `levels` values."""
    slots, counts = torch.zeros(len(lengths), 600, dtype=torch.int32), torch.zeros(len(lengths), dtype=torch.int32)
    width = -(-max(lengths) // 128) * 128
    scratch = torch.zeros(len(lengths), Scores.row_length(width))
    scores = (random(len(lengths), width, dtype=torch.float32) * levels / 8).round()
    scores[torch.arange(width) >= torch.tensor(lengths)[:, None]] = -torch.inf
    for number, level in enumerate((scores, scores.unflatten(1, (-1, FAN)).amax(2))):
        scratch[:, level_start(width, number) :][:, : level.shape[1]] = level

    if executor := executor_for(slots.device):
        table = torch.zeros(len(lengths), width // 64, dtype=torch.int32)
        keys = Keys.of(executor, torch.empty(1, 64), table, torch.tensor(lengths).int(), None, max_box_rows=64)
        requests = Requests(keys, keys.starts, count=len(lengths), rows=len(lengths), inner=Divisor.of(1))
        arguments = {"scores": Scores(scratch, width), "requests": requests, "slots": slots, "counts": counts}
        sizes = {"first_row": 0, "rows": len(lengths), "topk": 600, "page_size": 64}
        executor.prepare(Selector.on_a_cluster(), **arguments, **sizes, follows_scorer=int(levels > 8))()
    return slots, counts


def select_short_rows() -> object:
    return Indexer(heads=32, topk=64).select_keys(Inputs("cpu"), Batch(2, keys=64))()


def score(tokens: list[int], lengths: list[int]) -> object:
    """As vLLM has it on a B200: each token is an entry of the batch, and `requests` joins them."""
    call = Indexer(heads=32).score_keys(Inputs("cpu"), Batch(len(tokens), keys=max(lengths), shorter_by=0))
    requests = torch.arange(len(tokens)).repeat_interleave(torch.tensor(tokens))
    rows = {name: call.arguments[name][requests] for name in ("q", "weights", "block_table", "scores")}
    own_lengths = torch.tensor(lengths).int()[requests, None]
    return call.with_arguments(**rows, lengths=own_lengths, requests=requests.int())()
