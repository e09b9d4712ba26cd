"""What each rank of test_sharding.py runs. It is apart so that those processes need not import transformers."""

import datetime

import pytest
import torch
import torch.distributed as dist

import ptxcheck
from cute_kernels.nn import MlaAttention
from tests.accuracy import Random
from tests.kernels.audit import audit

PROMPTS = (33, 2)  # the second never leaves its first page, so a rank that shares it has no keys
PAGE_SIZE = 16


def run(config, tensors, arch, context_ranks=1, **groups):
    """The outputs and launches of ragged prompts, a decode step, and a sparse step."""
    layer = MlaAttention(config, tensors, dtype=torch.bfloat16, **groups).allocate_cache(8 // context_ranks, PAGE_SIZE)
    layer.cache.scale.fill_(torch.nan)
    table = torch.arange(layer.cache.pages, dtype=torch.int32).flip(0).view(2, -1)
    lengths, random, hidden = torch.tensor(PROMPTS, dtype=torch.int32), Random(), layer.config.hidden
    starts = torch.tensor([0, *PROMPTS]).cumsum(0, dtype=torch.int32)
    selected = torch.tensor([[[34, 2, 9, 20]], [[3, -1, 0, 7]]], dtype=torch.int32)
    with ptxcheck.checking(sms=1, arch=arch) as report:
        results = [
            layer(random.normal(35, hidden), layer.plan(table, lengths, tokens=35, cu_seqlens_q=starts)),
            layer(random.normal(2, 1, hidden), layer.plan(table, lengths + 1, tokens=1))[:, 0],
            layer(random.normal(2, 1, hidden), layer.plan(table, lengths + 2, tokens=1), selected)[:, 0],
        ]
    for launch in report.launches:
        audit(launch)
    return torch.cat(results), [launch.kernel for launch in report.launches if launch.kernel != "merge_splits"]


def main(rank, ranks, shardings, folder, *arguments):
    """`shardings` are the numbers of ranks that share a context. The others share heads."""
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    with pytest.raises(ValueError, match="are in both groups"):
        MlaAttention(*arguments[:2], head_group=dist.group.WORLD, context_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="must divide the 3 heads"):
        MlaAttention(arguments[0] | {"num_attention_heads": 3}, {}, head_group=dist.group.WORLD)
    for context_ranks in shardings:
        grid = torch.arange(ranks).view(-1, context_ranks)
        context, heads = (dist.new_subgroups_by_enumeration(rows.tolist())[0] for rows in (grid, grid.T))
        result = run(*arguments, context_ranks, head_group=heads, context_group=context)
        torch.save(result, folder / f"{context_ranks}-{rank}.pt")
    dist.destroy_process_group()
