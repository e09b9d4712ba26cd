"""A whole layer in one call. Knowing what runs before it, attention can start ahead of its turn."""

import inspect
from typing import Any, cast

import torch

from cute_kernels.kernels.calls import LayerCall, ProjectedCall, PrologCall
from cute_kernels.ops import backend, checks
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.output import MlaOutputWeights
from cute_kernels.ops.mla.projected import mla_decode_output
from cute_kernels.ops.mla.prolog import empty_results, mla_prolog
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights
from cute_kernels.ops.registry import operator


def _fake(x: torch.Tensor, output: MlaOutputWeights, **_: Any) -> tuple[torch.Tensor, ...]:
    return (x.new_empty((*x.shape[:-1], output.output.shape[0]), dtype=output.dtype),)


@operator(results=1, fake=_fake, writes=("cache", "out"))
def mla_layer(
    x: torch.Tensor,
    prolog: MlaPrologWeights,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache: MlaCache,
    block_table: torch.Tensor | None,
    seq_lens: torch.Tensor,
    output: MlaOutputWeights,
    *,
    softmax_scale: torch.Tensor | float,
    dequant_scale_x: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    rope_order: str = "halves",
    q_scale: torch.Tensor | float | None = None,
    sinks: torch.Tensor | None = None,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `mla_decode_output` of `mla_prolog`'s queries, with the same bits.

    x is [batch, tokens, hidden], or with cu_seqlens_q [tokens, hidden], and so is the result.
    """
    checks.check_instance("x", x, torch.Tensor)
    leading = ("batch", "tokens") if cu_seqlens_q is None else ("tokens",)
    checks.check_tensor("x", x, (x.dtype,), (*leading, "hidden"))
    checks.check_instance("prolog", prolog, MlaPrologWeights)
    checks.check_instance("output", output, MlaOutputWeights)

    def project() -> tuple[torch.Tensor, ...]:
        return inspect.unwrap(mla_prolog)(
            x,
            prolog,
            cos,
            sin,
            slots,
            cache,
            dequant_scale_x=dequant_scale_x,
            positions=positions,
            rope_order=rope_order,
            q_scale=q_scale,
        )

    def attend(q_nope: torch.Tensor, q_rope: torch.Tensor) -> torch.Tensor:
        return inspect.unwrap(mla_decode_output)(
            q_nope,
            q_rope,
            cache,
            block_table,
            seq_lens,
            output,
            softmax_scale=softmax_scale,
            q_scale=q_scale,
            sinks=sinks,
            causal=causal,
            cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=max_seqlen_q,
            gate=gate,
            out=out,
        )

    if backend.find_executor(x.device) is None:
        # The reference writes the cache as it goes, so attention's checks must come ahead of it.
        with backend.only_checking():
            attend(*empty_results(x, prolog, q_scale)[:2])

    with backend.collecting() as calls:
        q_nope, q_rope, _ = project()
        result = attend(q_nope, q_rope)
    if calls:
        executor = backend.executor_for(x.device)
        assert executor is not None
        first, rest = calls
        backend.launch(executor, LayerCall(cast(PrologCall, first), cast(ProjectedCall, rest)))
    return result
