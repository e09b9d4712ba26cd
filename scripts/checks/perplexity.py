"""The perplexity of SmolLM2-135M-Instruct with each type of cache, on the language reference that ships with Python."""

import argparse
import hashlib
import math
import platform
from collections import Counter
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import tqdm

import cute_kernels as ck
from examples.generate import CACHE_TYPES, MODEL, PAGE_SIZE, PagedCache, forward, load
from scripts.docs_tables import markdown, publish

CONTEXT = 1024
BASELINE = "none: transformers' eager attention"


class Nvfp4Cache(PagedCache):
    """With no global scale, as the engines have it for a checkpoint that was not calibrated."""

    def __init__(self, model: Any, capacity: int, rule: str) -> None:
        super().__init__(model, capacity, torch.uint8, scaled=False)
        layers, _, pages, _, heads, dim = self.pool.shape
        self.pool = self.pool.new_empty(layers, pages, 2 * heads, PAGE_SIZE, 9 * dim // 16)
        self.rule = rule

    def attend(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        views = ck.nvfp4_views(self.pool[layer], interleaved_v_scales=False)
        scales: Any = {"k_block_scale": views.k_block_scale, "v_block_scale": views.v_block_scale}
        ck.append_kv(k, v, views.k, views.v, self.slots, **scales, block_scale_rule=self.rule)
        return ck.attention(
            q, views.k, views.v, **scales, causal=True, block_table=self.block_table, seq_lens=self.seq_lens
        )


CACHES: dict[str, Callable[[Any, int], PagedCache]] = {
    "bf16": partial(PagedCache, dtype=CACHE_TYPES["bf16"]),
    "e4m3, a scale a token and head": partial(PagedCache, dtype=CACHE_TYPES["e4m3"]),
    "e4m3, no scale": partial(PagedCache, dtype=CACHE_TYPES["e4m3"], scaled=False),
    "e5m2, no scale": partial(PagedCache, dtype=CACHE_TYPES["e5m2"], scaled=False),
    "int8, a scale a token and head": partial(PagedCache, dtype=CACHE_TYPES["int8"]),
    "NVFP4": partial(Nvfp4Cache, rule="amax"),
    "NVFP4, `4over6`": partial(Nvfp4Cache, rule="4over6"),
}


@torch.no_grad()
def eager_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    ours = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logits = model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    model.set_attn_implementation(ours)
    return logits


def measure(model: Any, contexts: list[list[int]]) -> dict[str, tuple[float, float]]:
    """For each cache, the perplexity and the mean KL divergence from the baseline. A context is one prompt."""
    losses: Any = Counter()
    divergences: Any = Counter()
    for *tokens, last in tqdm(contexts, unit="context"):
        targets = torch.tensor([*tokens[1:], last], device=model.device)
        baseline = eager_logits(model, tokens).float().log_softmax(-1)
        losses[BASELINE] += torch.nn.functional.nll_loss(baseline, targets).item()
        for name, make_cache in CACHES.items():
            cache = make_cache(model, len(tokens))
            ours = forward(model, tokens, cache, len(tokens)).float().log_softmax(-1)
            losses[name] += torch.nn.functional.nll_loss(ours, targets).item()
            divergences[name] += torch.nn.functional.kl_div(
                ours, baseline, reduction="batchmean", log_target=True
            ).item()
    return {name: (math.exp(loss / len(contexts)), divergences[name] / len(contexts)) for name, loss in losses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contexts", type=int, default=4, choices=range(1, 65), metavar="1..64", help=f"of {CONTEXT} tokens each"
    )
    parser.add_argument("--docs", action="store_true", help="rewrite the docs' table")
    options = parser.parse_args()
    count = options.contexts
    model, tokenizer, path = load()
    tokens = tokenizer("\n".join(topics[name] for name in sorted(topics)), verbose=False)["input_ids"][
        : count * CONTEXT + 1
    ]
    digest = hashlib.sha256(tokenizer.decode(tokens).encode()).hexdigest()[:8]
    print(f"{path}\n{MODEL} in {model.dtype}, on {count} contexts of {CONTEXT} tokens.")
    print(f"The text is pydoc's topics in Python {platform.python_version()}; its SHA-256 begins {digest}.")
    results = measure(model, [tokens[start : start + CONTEXT + 1] for start in range(0, count * CONTEXT, CONTEXT)])
    rows = [(name, f"{perplexity:.3f}", f"{divergence:.5f}") for name, (perplexity, divergence) in results.items()]
    table = markdown(("Cache", "Perplexity", "KL divergence, nats a token"), rows)
    print(f"\n{table}")
    if options.docs:
        publish("perplexity", table)


if __name__ == "__main__":
    main()
