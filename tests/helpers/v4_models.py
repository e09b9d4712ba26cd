"""A small `DeepseekV4Attention` with random weights, as an outside oracle, and a server for the layer under test."""

import contextlib
from unittest import mock

import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as theirs

import cute_kernels as ck
from cute_kernels.nn import V4Attention
from cute_kernels.nn.v4 import indexer
from tests.helpers.accuracy import Random

HIDDEN = 128
# The published config's fields and YaRN, but trained on so few tokens that YaRN shows in a short test.
CONFIG = {
    "model_type": "deepseek_v4",
    "hidden_size": HIDDEN,
    "q_lora_rank": 128,
    "num_attention_heads": 4,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 8,
    "index_topk": 3,
    "sliding_window": 128,
    "num_hidden_layers": 1,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 4096,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    "vocab_size": 8,
    "moe_intermediate_size": 8,
    "n_routed_experts": 6,
    "num_hash_layers": 0,
}


class V4Model:
    """One layer in fp32, with weights that 16 bits hold exactly.

    Its scores have a deviation of about 2, so a few keys take most of a row's weight, and its sinks are among those.
    """

    def __init__(self, ratio, **changes):
        self.config = CONFIG | {"compress_ratios": [ratio]} | changes
        fields = {name: value for name, value in self.config.items() if name != "model_type"}
        config = transformers.DeepseekV4Config(**fields | {"rope_scaling": dict(fields["rope_scaling"])})
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        self.attention = self.model.layers[0].self_attn.requires_grad_(False)
        random = Random()
        for name, weight in self.attention.named_parameters():
            if name.endswith("proj.weight"):
                spread = {"std": weight.shape[1] ** -0.5}
            elif name.endswith("norm.weight"):
                spread = {"std": 0.6, "mean": 2.0}
            else:
                spread = {"std": 1.0, "mean": 3.0 if name == "sinks" else 0.0}
            weight.copy_(random.normal(*weight.shape, **spread).half())
        self.scores = None  # of the indexer, in the last call

    def layer(self, **options):
        return V4Attention(self.config, self.attention.state_dict(), 0, **{"dtype": torch.float32, **options})

    @torch.no_grad()
    def __call__(self, x, chosen=None, steps=None, formats=None):
        """The output for one request [tokens, hidden], fed in steps of these sizes through transformers' own cache.

        `chosen` [tokens, topk] stands in for what its indexer selects, and `formats` round the window's rows and the
        compressed keys as such caches do.
        """
        results, scores, cache = [], [], transformers.DynamicCache(config=self.model.config)
        select, attend = theirs.select_compression_indices, theirs.eager_attention_forward

        def feed(_, arguments, options):
            return arguments, {**options, "hidden_states": x[None, span].cpu().to(self.model.dtype)}

        def choose(given, *arguments, **options):
            scores.extend(given[0])
            return select(given, *arguments, **options) if chosen is None else chosen[None, span].cpu().long()

        def attend_rounded(module, q, k, _, *arguments, **options):
            if formats:
                parts = k[0, 0].tensor_split([len(x)])
                k = torch.cat([rounded(rows, format) for rows, format in zip(parts, formats, strict=True)])[None, None]
            return attend(module, q, k, k, *arguments, **options)

        with (
            mock.patch.object(theirs, "eager_attention_forward", attend_rounded),
            self.attention.register_forward_pre_hook(feed, with_kwargs=True),
            self.attention.register_forward_hook(lambda *call: results.append(call[-1][0][0])),
            mock.patch.object(theirs, "select_compression_indices", choose),
        ):
            for span in torch.arange(len(x)).split(steps or len(x)):
                self.model(torch.zeros(1, len(span), dtype=torch.long), cache=cache, use_cache=True)
        self.scores = scores
        return torch.cat(results).to(x.device)


def rounded(rows, format):
    cache, slots = ck.MlaCache.allocate(len(rows), 1, format, widths=(512, 0)), torch.arange(len(rows))
    cache.write(slots, rows, None)
    return cache.read(slots)[0]


def assert_best_were_chosen(model, chosen, ratio, bound):
    """By transformers' last scores, no key left out beats a chosen one by more than `bound` of the largest."""
    for token, (scores, own) in enumerate(zip(model.scores, chosen.cpu(), strict=True)):
        seen = scores[: (token + 1) // ratio]
        is_chosen = torch.isin(torch.arange(len(seen)), own)
        assert is_chosen.sum() == (own >= 0).sum() == min(len(seen), len(own))
        if not is_chosen.all():
            assert seen[~is_chosen].max() - seen[is_chosen].min() <= bound * seen.abs().max(), token


def spoil(cache):
    """Fill all that a layer keeps with NaN, as other requests may have left it."""
    for part in (cache.window, cache.compressed, cache.index_keys, cache.projected, cache.index_projected):
        if part is not None:
            getattr(part, "pool", part).view(torch.uint8).fill_(0xFF)


@contextlib.contextmanager
def recorded_selections():
    found, select = [], indexer.select_keys

    def recording(*arguments, **options):
        found.append(select(*arguments, **options))
        return found[-1]

    with mock.patch.object(indexer, "select_keys", recording):
        yield found


def serve(layer, requests, schedule):
    """Run requests [tokens, hidden] in steps. Each row of `schedule` gives how many tokens each brings.

    Pages and rings are in reverse order. Returns for each request its output, and the numbers of the compressed keys
    that its tokens chose, or None.
    """
    device, cache = requests[0].device, layer.cache
    width = -(-max(map(len, requests)) // cache.page_size)
    table = torch.arange(len(requests) * width, dtype=torch.int32, device=device).flip(0).view(-1, width)
    rings = torch.arange(len(requests), device=device).flip(0)
    done, outputs, slots = [0] * len(requests), [], []
    for counts in schedule:
        parts = [request[start : start + count] for request, start, count in zip(requests, done, counts, strict=True)]
        done = [start + count for start, count in zip(done, counts, strict=True)]
        if len(set(counts)) == 1:
            x, options = torch.stack(parts), {"tokens": counts[0]}
        else:
            starts = table.new_tensor([0, *counts]).cumsum(0, dtype=torch.int32)
            x, options = torch.cat(parts), {"tokens": sum(counts), "cu_seqlens_q": starts}
        with recorded_selections() as found:
            y = layer(x, layer.plan(table, table.new_tensor(done), rings=rings, **options))
        outputs.append(y.flatten(0, -2).split(counts))
        slots += [chosen[:, 0].split(counts) for chosen, _ in found]

    chosen = [None] * len(requests)
    for request, parts in enumerate(zip(*slots, strict=True)):
        own, keys = torch.cat(parts), cache.compressed.page_size
        chosen[request] = ((table[request, 0] - own // keys) * keys + own % keys).where(own >= 0, -1)
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)], chosen
