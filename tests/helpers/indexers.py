"""transformers' indexers as oracles for ours, which scores in e4m3."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


def _rounded(values, dim):
    scale = (values.abs().amax(dim, keepdim=True).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


class _ScoringInE4m3(TorchFunctionMode):
    """Rounds the operands of an indexer's first product: q [..., heads, 128] and the keys [..., 128, keys]."""

    has_scored = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and not self.has_scored:
            self.has_scored = True
            args = _rounded(args[0], -1), _rounded(args[1], -2)
        return function(*args, **kwargs or {})


def scoring_in_e4m3(model):
    """Make the model's indexers round their queries and keys as an `fp8` index cache has them."""

    def rounding(forward):
        def run(*arguments, **options):
            with _ScoringInE4m3():
                return forward(*arguments, **options)

        return run

    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.forward = rounding(module.forward)
    return model


@contextlib.contextmanager
def breaking_near_ties(model, choices, margin):
    """The model's indexers prefer the given positions, by a margin relative to a token's largest score.

    `choices` has [batch, tokens, topk] for each of their calls, with -1 for none. So the model makes those choices if
    they are its own but for that much rounding, and otherwise does not.
    """
    module, choices = sys.modules[type(model).__module__], iter(choices)
    select = module.select_topk_indices

    def preferring(scores, budget):
        is_chosen = (next(choices)[..., None] == torch.arange(scores.shape[-1], device=scores.device)).any(-2)
        largest = scores.nan_to_num(neginf=0).abs().amax(-1, keepdim=True)
        return select(scores + is_chosen * margin * largest, budget)

    with mock.patch.object(module, "select_topk_indices", preferring):
        yield
