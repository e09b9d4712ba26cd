"""What lets one piece of code serve both eager calls and `torch.compile(fullgraph=True)`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


def demand(condition: bool | torch.Tensor, message: str) -> None:
    """Raise unless the condition holds. A graph cannot read it, and asserts on the device."""
    if isinstance(condition, torch.Tensor) and torch.compiler.is_compiling():
        # Inductor pastes the message into its C++ between double quotes, and escapes none.
        torch._assert_async(condition, message.replace('"', "'"))
    elif not condition:
        raise ValueError(message)


def opaque(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function one node of a graph. `fake` returns empty tensors like its results.

    The compiler then neither copies nor rearranges the views that it cuts from its arguments.
    Eager calls skip the dispatcher.
    """

    def decorate(function: Any) -> Any:
        name = f"cute_kernels_nn::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate


def without_gradient(out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """Returns `out`, such that a backward pass through it raises.

    Without this, the residual stream would carry a gradient that silently omits attention.
    """
    tracked = [tensor for tensor in inputs if tensor.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return out
    return cast(torch.Tensor, _NoGradient.apply(out, *tracked))


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*inputs)
        return out.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[_refuse_gradient(gradient, tensor) for tensor in context.saved_tensors]


# The compiler traces a backward pass whether or not one will run, so only running may raise.
@opaque(fake=lambda gradient, of: torch.empty_like(of))
def _refuse_gradient(gradient: torch.Tensor, of: torch.Tensor) -> torch.Tensor:
    raise RuntimeError('cute_kernels has no gradient; use attn_implementation="sdpa"')
