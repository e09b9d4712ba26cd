"""`ck.attention` as an attention implementation for Hugging Face transformers.

register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="cute_kernels")
"""

from typing import Any, cast

import torch

from cute_kernels.ops.attention import attention

NAME = "cute_kernels"
_STATIC_CACHE = "the keys have room after the last query, as a StaticCache's do; use a DynamicCache"


class _NoGradient(torch.autograd.Function):
    """Without this, the residual stream would carry a gradient that silently leaves attention out."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError('ck.attention has no gradient; use attn_implementation="sdpa"')


def register(name: str = NAME) -> str:
    """Make `name` a choice of `attn_implementation`, and return it."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(name, attention_forward)
    AttentionMaskInterface.register(name, sdpa_mask)  # without one, transformers drops the padding mask silently
    return name


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, ·] and returns [batch, tokens, heads, ·]. A padding token's output is zeros.

    Where there is a mask it is read on the host, and a padded batch is copied into ragged form.
    """
    for name in ("dropout", "output_attentions", "position_bias"):
        if isinstance(others.get(name), torch.Tensor) or others.get(name):
            raise ValueError(f'{name} is set, and ck.attention has no such thing; use attn_implementation="eager"')
    if module.training and query.requires_grad:
        raise ValueError("the model is in training mode, and ck.attention has no gradient; call model.eval()")
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = sliding_window if causal else None
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options: dict[str, Any] = dict(softmax_scale=scaling, causal=causal, window=window, softcap=softcap, sinks=s_aux)

    if attention_mask is None and causal and 1 < q.shape[1] < k.shape[1]:
        raise ValueError(_STATIC_CACHE)
    if attention_mask is not None:
        queries, keys = _real_tokens(attention_mask, len(q), causal, window)
        if not (queries.all() and keys.all()):
            starts = [torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)) for real in (queries, keys)]
            ragged = attention(q[queries], k[keys], v[keys], cu_seqlens_q=starts[0], cu_seqlens_k=starts[1], **options)
            out = q.new_zeros((*q.shape[:3], v.shape[3]))
            out[queries] = cast(torch.Tensor, ragged)
            return _NoGradient.apply(out, q, k, v), None
    return _NoGradient.apply(attention(q, k, v, **options), q, k, v), None


def _real_tokens(mask: torch.Tensor, batch: int, causal: bool, window: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Which queries and keys are not padding, once it is certain that the mask says nothing more than that."""
    if mask.dtype is not torch.bool or mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(
            f"attention_mask is {mask.dtype} {list(mask.shape)}; give the model a padding mask [batch, keys]"
        )
    seen = mask[:, 0].expand(batch, -1, -1)
    tokens, keys = seen.shape[1], seen.any(1)
    queries, expected = torch.ones_like(seen[:, :, 0]), keys[:, None]
    if causal:
        queries = seen[:, :, -tokens:].diagonal(dim1=1, dim2=2)  # a real token sees itself
        if not queries.any() and keys.any():
            raise ValueError(_STATIC_CACHE)
        rank = keys.cumsum(1)  # positions, once the padding is gone
        own, other = rank[:, -tokens:, None], rank[:, None]
        expected = expected & (other <= own) & (other > own - (window or keys.shape[1]))
    if ((seen != expected) & queries[:, :, None]).any():
        raise ValueError(
            "attention_mask is more than padding, a causal mask and a sliding window: it may pack sequences, "
            'have padding inside a window, or mask by chunks or images; use attn_implementation="sdpa"'
        )
    return queries, keys
