"""`ck.attention` as a function of transformers' `AttentionInterface`."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from cute_kernels.nn import scaled_rows
from cute_kernels.nn.huggingface.mask import Mask, as_mask
from cute_kernels.nn.mask_pattern import ROOM_AFTER_QUERIES, Pattern
from cute_kernels.nn.padding import Padding
from cute_kernels.nn.tracing import opaque, without_gradient
from cute_kernels.ops.gqa.attention import attention

NAME = "cute_kernels"

# Models hand their attention every keyword that nothing above it has used. These are known to mean
# nothing to it. Any other that is set is refused, since a new model may bring its own: a selection
# of keys, a bias, a sink for each token.
_HARMLESS = frozenset(
    {
        # For the model.
        "position_ids",
        "cache_position",
        "use_cache",
        "logits_to_keep",
        "return_dict",
        "output_hidden_states",
        "output_router_logits",
        "labels",
        "shift_labels",
        "num_items_in_batch",
        # Left over from a processor.
        "token_type_ids",
        "mm_token_type_ids",
        "second_per_grid_ts",
        "image_sizes",
        # For recurrent layers. Packed sequences show in the mask.
        "seq_idx",
        # Bounds for cu_seq_lens_q and cu_seq_lens_k, which are refused.
        "max_length_q",
        "max_length_k",
        # Of the gradient.
        "deterministic",
    }
)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, ·] and returns [batch, tokens, heads, ·].

    A padding token's output is zeros. As in eager attention, a mask alone says which keys a query
    sees. `is_causal` and `sliding_window` stand in for it.
    """
    check_call(module, query, others)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    batch, _, tokens, _ = query.shape
    keys = key.shape[2]
    if attention_mask is None:
        pattern = _without_mask(tokens, keys, causal, sliding_window)
        padding = None
    else:
        mask = as_mask(attention_mask, (batch, tokens, keys), causal)
        pattern = mask.pattern
        padding = mask.padding

    left, right = _sides(pattern.window)
    out = _attend_padded(
        query.detach(),
        key.detach(),
        value.detach(),
        padding=[] if padding is None else padding.to(query.device).tensors(),
        sinks=None if s_aux is None else s_aux.detach(),
        softmax_scale=scaling,
        softcap=softcap,
        causal=pattern.causal,
        left=left,
        right=right,
        chunk=pattern.chunk,
    )
    return without_gradient(out, query, key, value), None


def check_call(module: torch.nn.Module, x: torch.Tensor, keywords: Mapping[str, Any]) -> None:
    """Refuse training, and keywords that ask for more than the kernels do."""
    for name, given in keywords.items():
        is_off = given is None or (isinstance(given, (int, float)) and not given)
        if not is_off and name not in _HARMLESS:
            raise ValueError(
                f"{name} is set, and our attention has no such thing; "
                'use attn_implementation="eager"'
            )
    if module.training and x.requires_grad:
        raise ValueError(
            "the model is in training mode, and our attention has no gradient; call model.eval()"
        )


def _empty_output(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any
) -> torch.Tensor:
    batch, heads, tokens, _width = query.shape
    return query.new_empty((batch, tokens, heads, scaled_rows.width(value)))


@opaque(fake=_empty_output)
def _attend_padded(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    padding: list[torch.Tensor],
    sinks: torch.Tensor | None,
    softmax_scale: float | None,
    softcap: float | None,
    causal: bool,
    left: int | None,
    right: int | None,
    chunk: int | None,
) -> torch.Tensor:
    options: dict[str, Any] = {
        "sinks": sinks,
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "causal": causal,
        "window": (left, right),
        "chunk": chunk,
    }
    q = query.transpose(1, 2)
    k = key.transpose(1, 2)
    v = value.transpose(1, 2)
    if not padding:
        return _attend(q, k, v, **options).contiguous()
    padded = Padding.from_tensors(padding)
    out = _attend(**vars(padded.ragged(q, k, v)), max_seqlen_q=q.shape[1], **options)
    return padded.restored(out.contiguous())


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    k, k_scale = scaled_rows.split(k)
    v, v_scale = scaled_rows.split(v)
    return cast(torch.Tensor, attention(q, k, v, k_scale=k_scale, v_scale=v_scale, **options))


def _sides(window: int | tuple[int, int] | None) -> tuple[int | None, int | None]:
    """Returns how many keys a query sees before its own, and after it."""
    if window is None:
        return None, None
    return window if isinstance(window, tuple) else (window - 1, 0)


def _without_mask(
    tokens: int, keys: int, causal: bool, window: int | tuple[int, int] | None
) -> Pattern:
    if causal and 1 < tokens < keys:
        raise ValueError(ROOM_AFTER_QUERIES)
    if causal or not isinstance(window, int):
        return Pattern(causal, window)
    # transformers' own implementations disagree: FlashAttention applies it, and eager does not.
    if window < keys:
        raise ValueError(
            f"sliding_window is {window} with no mask, in a layer that is not causal; "
            "pass (left, right)"
        )
    return Pattern(causal)
