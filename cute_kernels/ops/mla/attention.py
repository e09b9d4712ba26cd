"""What `mla_decode`, `sparse_mla` and `selected_attention` share: all but their keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from cute_kernels.formats import E4M3
from cute_kernels.kernels.calls import MLA_KERNELS, AttentionCall, KeySource, Scalar
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.reference.mla_attention import output_dtype
from cute_kernels.runtime.executor import Executor


def fake_results(q_nope: torch.Tensor, **_: Any) -> tuple[torch.Tensor, ...]:
    out = q_nope.new_empty(q_nope.shape, dtype=output_dtype(q_nope))
    lse = q_nope.new_empty(q_nope.shape[:-1], dtype=torch.float32)
    return out, lse


def check_queries(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor | None,
    out: torch.Tensor | None,
    leading: Sequence[str | EllipsisType],
    widths: tuple[int, int],
) -> None:
    """Check the queries and their output. `leading` names the dimensions before the heads."""
    latent_width, rope_width = widths
    check_tensor("q_nope", q_nope, (*FLOATS, E4M3.dtype), (*leading, "heads", latent_width))
    checks.check_bulk("q_nope", q_nope)
    check_has_rope("q_rope", q_rope, widths)
    if q_rope is not None:
        check_tensor("q_rope", q_rope, (q_nope.dtype,), (*q_nope.shape[:-1], rope_width))
        checks.check_bulk("q_rope", q_rope)
    if out is not None:
        checks.check_output("out", out, output_dtype(q_nope), q_nope.shape)


def check_has_rope(name: str, rope: torch.Tensor | None, widths: tuple[int, int]) -> None:
    """Check that rotary channels are given if, and only if, the cache takes them separately."""
    latent_width, rope_width = widths
    if rope is None and rope_width:
        raise TypeError(
            f"{name} is None, but the keys have {rope_width} rotary channels; "
            "it must be a torch.Tensor"
        )
    if rope is not None and not rope_width:
        raise ValueError(
            f"{name} was given, but all {latent_width} channels of the cache's rows are both key "
            "and value; it must be None"
        )


def check_cache(cache: MlaCache, q_dtype: torch.dtype, name: str = "cache") -> None:
    """Check that queries of this type can attend to the cache."""
    is_plain_e4m3 = cache.latent.dtype is E4M3.dtype and cache.row.has_one_scale
    if q_dtype is E4M3.dtype and not is_plain_e4m3:
        raise TypeError(
            f"q_nope has dtype {q_dtype}, which needs an 'fp8' cache with one scale for its whole "
            f"rows; for this {cache.format!r} cache it must be torch.float16 or torch.bfloat16"
        )
    if not cache.row.value.element.is_quantised:
        check_tensor(f"{name}.latent", cache.latent, (q_dtype,), (...,))
        if cache.rope is not None:
            check_tensor(f"{name}.rope", cache.rope, (q_dtype,), (...,))


@dataclass(frozen=True, eq=False, kw_only=True)
class MlaOptions:
    """The keyword arguments that mean the same to all three operators."""

    softmax_scale: Scalar
    q_scale: Scalar | None = None
    out_scale: Scalar | None = None
    sinks: torch.Tensor | None
    kernel: str | None
    batch_invariant: bool = False

    def checked(self, heads: int) -> "MlaOptions":
        """Returns the options with each scale as a float, or as a tensor with no dimensions."""
        if self.sinks is not None:
            check_tensor("sinks", self.sinks, FLOATS, (heads,))
        if self.kernel is not None:
            checks.check_choice("kernel", self.kernel, MLA_KERNELS)
        checks.check_instance("batch_invariant", self.batch_invariant, bool)
        if self.batch_invariant and self.kernel == "wide":
            raise ValueError(
                "batch_invariant=True was given with kernel='wide', "
                "whose sums follow its tile's shape"
            )
        return replace(
            self,
            softmax_scale=checks.scalar("softmax_scale", self.softmax_scale),
            q_scale=checks.optional_scalar("q_scale", self.q_scale),
            out_scale=checks.optional_scalar("out_scale", self.out_scale),
        )

    @property
    def scales_and_sinks(self) -> dict[str, Any]:
        """The options that the reference takes too."""
        return {
            "softmax_scale": self.softmax_scale,
            "q_scale": self.q_scale,
            "out_scale": self.out_scale,
            "sinks": self.sinks,
        }


class QueryRows(NamedTuple):
    """The tensors that have a row for each token and head."""

    q_nope: torch.Tensor
    q_rope: torch.Tensor | None
    out: torch.Tensor
    lse: torch.Tensor

    @classmethod
    def allocate(
        cls,
        executor: Executor,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> "QueryRows":
        """Allocate the LSE, and the output unless the caller has given one."""
        dtype = output_dtype(q_nope)
        checks.check_kernel_dtype("q_nope", dtype)
        if out is None:
            out = executor.empty(q_nope.shape, dtype)
        lse = executor.empty(q_nope.shape[:-1], torch.float32)
        return cls(q_nope, q_rope, out, lse)

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> "QueryRows":
        """Returns the same view of all four."""
        q_rope = None if self.q_rope is None else view(self.q_rope)
        return QueryRows(view(self.q_nope), q_rope, view(self.out), view(self.lse))


def attention_call(
    rows: QueryRows, cache: MlaCache, source: KeySource, options: MlaOptions
) -> AttentionCall:
    """Describe MLA as attention with one KV head. The rows are [batch, tokens, heads, ...]."""
    channel_scales = {}
    for part, scale in zip(cache.row.keys, (cache.scale, cache.rope_scale), strict=False):
        if part.by_channel and scale is not None:
            channel_scales[part.name] = scale.expand(part.channels)

    return AttentionCall(
        is_mla=True,
        q=_given(latent=rows.q_nope, rope=rows.q_rope),
        out=rows.out,
        lse=rows.lse,
        row=cache.row,
        cache=_with_head(latent=cache.latent, rope=cache.rope),
        is_nz=cache.layout == "PA_NZ",
        source=source,
        scales=_with_head(latent=cache.token_scales),
        channel_scales=channel_scales,
        block_scales=_with_head(latent=cache.block_scales),
        cache_scale=cache.scale if cache.row.has_one_scale else None,
        softmax_scale=options.softmax_scale,
        q_scale=options.q_scale,
        out_scale=options.out_scale,
        sinks=options.sinks,
        kernel=options.kernel,
        batch_invariant=options.batch_invariant,
    )


def _given(**parts: torch.Tensor | None) -> dict[str, torch.Tensor]:
    return {name: part for name, part in parts.items() if part is not None}


def _with_head(**parts: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """View each part of a cache that exists as [pages, page, 1, ·]."""
    return {name: part.unsqueeze(2) for name, part in _given(**parts).items()}
