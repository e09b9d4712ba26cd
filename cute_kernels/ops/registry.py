"""`@operator` makes a function a public operator. A call of it then takes one of two paths.

eager   `memoised` replays the launches that an earlier call of the same shapes recorded, and
        only without such a plan runs the function. It does not go through torch's dispatcher,
        which alone would cost more than the rest of a warm call.
traced  Under `torch.compile` or another tracer, it calls `torch.ops.cute_kernels.<name>`, with
        the arguments flattened by `schema.py`. That is memoised in the same way when it runs.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

from cute_kernels.ops import arguments, backend, schema, small_views
from cute_kernels.ops.nvtx import nvtx_range
from cute_kernels.runtime.effects import is_watched
from cute_kernels.runtime.memory import has_own_dispatch
from cute_kernels.runtime.plan import memoised

Function = TypeVar("Function", bound=Callable)
Fake = Callable[..., tuple[torch.Tensor, ...]]

# Each public operator, with the form of it that is neither memoised nor traced.
OPERATORS: dict[Callable[..., Any], Callable[..., Any]] = {}
_library = torch.library.Library("cute_kernels", "DEF")


def _no_results(**_: Any) -> tuple[torch.Tensor, ...]:
    return ()


def operator(
    *,
    results: int = 0,
    fake: Fake = _no_results,
    writes: Collection[str] = (),
    in_place: arguments.InPlace | None = None,
) -> Callable[[Function], Function]:
    """Register a function that returns `results` tensors, or with `return_lse=False` the first.

    `fake` takes the function's arguments by name and returns empty tensors like all its results,
    for `torch.compile`. Sizes may be symbolic there, so it must not compare them.

    The arguments that it `writes` may overlap no other, unless `in_place` lets one be that very
    view. If it writes `out`, it also gets the overload `into`, since an operator of `torch.ops`
    may not return one of its arguments.
    """

    def decorate(function: Any) -> Any:
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        defaults = {name: each.default for name, each in parameters.items()}
        positional = sum(each.kind is not each.KEYWORD_ONLY for each in parameters.values())

        def tensors_of(args: tuple, kwargs: dict[str, Any]) -> list[arguments.TensorArgument]:
            given = dict(zip(names, args, strict=False)) | kwargs
            in_order = {name: given[name] for name in names if name in given}
            return list(arguments.tensors_of(in_order, writes))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            tensors = tensors_of(args, kwargs)
            arguments.check(tensors, in_place or {})
            device = tensors[0].tensor.device if tensors else torch.device("cpu")
            with small_views.staging(device):
                return function(*args, **kwargs)

        fresh = _Overload(checked, fake, results, writes, into=False)
        into = _Overload(checked, fake, results, writes, into=True) if "out" in writes else None

        def traced(args: tuple, kwargs: dict[str, Any]) -> Any:
            by_position = {names[index]: value for index, value in enumerate(args[:positional])}
            given = {**defaults, **by_position, **kwargs}
            lacks_one = any(value is schema.REQUIRED for value in given.values())
            if lacks_one or len(args) > positional or len(given) > len(names):
                raise TypeError(
                    f"{function.__name__} lacks an argument, or was given one that it does not take"
                )
            with torch.no_grad():
                if into is None or given["out"] is None:
                    found = fresh(given)
                else:
                    lse = into(given)
                    found = given["out"] if lse is None else (given["out"], lse)
            return found if given.get("return_lse", True) else found[0]

        def unplanned(*args: Any, **kwargs: Any) -> Any:
            # Such a subclass gets the call from the dispatcher, and passes plain tensors on, or
            # refuses.
            if any(has_own_dispatch(type(each.tensor)) for each in tensors_of(args, kwargs)):
                return traced(args, kwargs)
            return checked(*args, **kwargs)

        planned = memoised(unplanned, writes, names, backend.find_executor)
        eager = nvtx_range(planned, function.__name__)

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return traced(args, kwargs)
            # A dispatch mode, such as that of fake tensors or of make_fx, is a tracer too, unless
            # it is recording the plan of a `replayed` caller.
            if torch._C._len_torch_dispatch_stack():
                return unplanned(*args, **kwargs) if is_watched() else traced(args, kwargs)
            return eager(*args, **kwargs)

        OPERATORS[public] = checked
        return public

    return decorate


def replayed(name: str, *, writes: Collection[str]) -> Callable[[Function], Function]:
    """Memoise a function that checks its arguments, cuts views of them and calls operators.

    A warm call then skips all three. The rules are those of runtime/plan.py, and a tracer sees
    through it to the operators. `name` is for Nsight.
    """

    def decorate(function: Any) -> Any:
        names = list(inspect.signature(function).parameters)
        planned = memoised(function, writes, names, backend.find_executor, calls_operators=True)
        eager = nvtx_range(planned, name)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
                return function(*args, **kwargs)
            return eager(*args, **kwargs)

        return call

    return decorate


class _Overload:
    """Defines and implements one schema of `torch.ops`.

    It always returns the LSE. With `into`, it takes `out` and leaves that out of its results.
    """

    def __init__(
        self, function: Any, fake: Fake, results: int, writes: Collection[str], into: bool
    ) -> None:
        self._function = function
        self._fake_results = fake
        self._first_result = 1 if into else 0

        given = inspect.signature(function).parameters
        self._fixed = {"return_lse": True} if "return_lse" in given else {}
        skipped = [*self._fixed, "out"] if "out" in writes else list(self._fixed)
        self._arguments = [
            schema.argument(name, each.annotation, each.default)
            for name, each in given.items()
            if name not in skipped
        ]
        if into:
            self._arguments.append(schema.argument("out", torch.Tensor))

        flat = [parameter for each in self._arguments for parameter in each.parameters]
        written = [
            parameter.name
            for each in self._arguments
            for parameter in each.parameters
            if each.name in writes and parameter.holds_results
        ]
        declared = schema.in_declared_order(flat)
        self._names = [parameter.name for parameter in flat]
        self._defaults = {parameter.name: parameter.default for parameter in declared}

        name = f"{function.__name__}.into" if into else function.__name__
        signature = schema.signature(declared, written, results - self._first_result)
        planned = memoised(self._run, written, list(self._defaults), backend.find_executor)
        _library.define(name + signature, tags=torch.Tag.pt2_compliant_tag)
        _library.impl(name, nvtx_range(planned, function.__name__), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"cute_kernels::{name}", self._fake, lib=_library)
        overloads = getattr(torch.ops.cute_kernels, function.__name__)
        self._op = overloads.into if into else overloads.default

    def __call__(self, given: Mapping[str, Any]) -> Any:
        """Call the dispatcher with the function's arguments, given by name."""
        values = [value for each in self._arguments for value in each.split(given[each.name])]
        by_name = dict(zip(self._names, values, strict=True))
        # By position, since Dynamo refuses a keyword `out` that is not contiguous.
        return self._op(*[by_name[name] for name in self._defaults])

    def _run(self, *values: Any) -> Any:
        found = self._function(**self._joined(values, is_fake=False), **self._fixed)
        if found is None:
            return None
        return self._returned(found if isinstance(found, tuple) else (found,))

    def _fake(self, *values: Any) -> Any:
        return self._returned(self._fake_results(**self._joined(values, is_fake=True)))

    def _joined(self, values: tuple, is_fake: bool) -> dict[str, Any]:
        """Returns the function's arguments. The dispatcher drops last values that are defaults."""
        flat = self._defaults | dict(zip(self._defaults, values, strict=False))
        return {each.name: each.join(flat, is_fake) for each in self._arguments}

    def _returned(self, found: tuple[torch.Tensor, ...]) -> Any:
        # A fake's results are contiguous, and a reference's need not be.
        results = tuple(tensor.contiguous() for tensor in found[self._first_result :])
        if not results:
            return None
        return results if len(results) > 1 else results[0]
