"""A handle on vLLM in another process, since it patches torch. One process serves many engines in turn."""

import contextlib
import multiprocessing
import os
import pkgutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from tests.engines.checkpoints import random_prompt
from tests.engines.harness import SETTINGS
from tests.helpers.accuracy import BOUND
from tests.helpers.indexers import breaking_near_ties

# Bounds on `Run.error`, in nats. Each is about twice what one rounding gives on the reference: of activations to bf16,
# and of a cache or activations to e4m3.
BF16_BOUND = 0.025
FP8_BOUND = 0.1

# Steps take 32 tokens, so the second prompt is cut in two, and its end shares a step with a prompt and a decoding
# request. The last prompt finds its first two pages in the cache.
_TEXT = random_prompt(60)
ROUNDS = ([_TEXT[:5], _TEXT[10:50], _TEXT[50:]], [[*_TEXT[10:44], 7, 8]])
SHORT_PROMPTS = [_TEXT[:3], _TEXT[3:5]]


@dataclass(frozen=True)
class Run:
    requests: list  # see `session._plain`
    ranks: list  # see `Worker.report`

    @property
    def steps(self):
        return self.ranks[0]["steps"]

    @property
    def launches(self):
        return Counter(self.ranks[0]["launches"])

    @property
    def tokens(self):
        return [request["tokens"] for request in self.requests]

    def error(self, checkpoint):
        """The root mean square of the differences from transformers, over the likeliest tokens' log-probabilities."""
        differences = []
        for request in self.requests:
            with self._ties_broken_alike(checkpoint.oracle, [*request["prompt"], *request["tokens"]]):
                expected = checkpoint.logprobs(request["prompt"], request["tokens"])
            for row, top in zip(expected, request["logprobs"], strict=True):
                differences += [logprob - row[token].item() for token, logprob in top.items()]
        return torch.tensor(differences).square().mean().sqrt().item()

    def _ties_broken_alike(self, oracle, tokens):
        """An oracle's indexer makes our choice of keys where that is its own but for e4m3's rounding."""
        if not (by_layer := self.ranks[0]["choices"]):
            return contextlib.nullcontext()
        none = [-1] * oracle.config.index_topk  # the last token is not fed back
        choices = [torch.tensor([[chosen.get(each, none) for each in enumerate(tokens)]]) for chosen in by_layer]
        return breaking_near_ties(oracle, choices, margin=BOUND[torch.float8_e4m3fn])


class Engine:
    def __init__(self, folder):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (folder,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self.call("stop")

    def call(self, function, *args, **kwargs):
        """A function of `session`."""
        return self._process.submit(_call, function, args, kwargs).result()

    def start(self, checkpoint, backend, **options):
        self.call("start", checkpoint.path, attention_backend=backend, **options)
        return self

    def generate(self, *rounds, tokens, on="reference", **options):
        return Run(*self.call("generate", rounds, tokens, on, **options))

    def ask(self, method, *args, **kwargs):
        """A method of the first rank's worker."""
        return self.call("ask_ranks", method, *args, **kwargs)[0]


def _set_up(folder):
    """Give the platform an entry point, in this process and in those that it starts."""
    distribution = folder / "cpu_platform-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntests = {__package__}:find_platform\n")
    sys.path.append(str(folder))
    os.environ.update(SETTINGS, VLLM_CACHE_ROOT=str(folder / "cache"), VLLM_CPU_OMP_THREADS_BIND="nobind")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # as `vllm serve` starts its workers


def _call(function, args, kwargs):
    return pkgutil.resolve_name(f"{__package__}.session:{function}")(*args, **kwargs)
