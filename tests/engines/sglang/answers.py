"""What SGLang generated, and how far that is from transformers."""

from collections import Counter
from dataclasses import dataclass, field

import torch

TOP = 32
# Bounds on `errors`. Logits in bf16 alone give about 0.005.
BF16 = 0.03
E4M3 = 0.15  # in the cache, or in the activations that meet FP8 weights


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    top_tokens: list[list[int]] = field(default_factory=list)  # the TOP likeliest at each step
    top_logprobs: list[list[float]] = field(default_factory=list)
    cached_tokens: int = 0


@dataclass
class Served:
    answers: list[Answer] = field(default_factory=list)
    steps: dict[str, list[Answer]] = field(default_factory=dict)  # each row of logits, by forward mode
    batches: Counter = field(default_factory=Counter)  # by SGLang's forward mode
    launches: Counter = field(default_factory=Counter)  # by kernel
    compiled_late: set[str] = field(default_factory=set)  # kernels that start-up did not ask for
    warnings: list[str] = field(default_factory=list)
    pool: str = ""
    fused_layers: int = 0
    copied_bytes: int = 0


def errors(checkpoint, answers):
    """For each generated token, the root mean square error of its step's top log-probabilities."""
    found = []
    for answer in answers:
        expected = checkpoint.logprobs(answer.prompt, answer.tokens).gather(1, torch.tensor(answer.top_tokens))
        found += (torch.tensor(answer.top_logprobs) - expected).square().mean(1).sqrt().tolist()
    return torch.tensor(found)


def assert_right(checkpoint, answers, bound):
    worst = errors(checkpoint, answers).max().item()
    print(f"largest error {worst:.3f}")
    assert worst < bound
