"""Records what an operator's call allocates and launches, and replays that for calls that differ only in addresses.

Checks and launchers read no tensor, so their decisions follow from what the key holds: shapes, strides, dtypes,
devices, alignments and plain values. They also see which tensors overlap, which a plan's guards hold it to.
"""

import dataclasses
import functools
import itertools
import numbers
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from cute_kernels.runtime.executor import Executor, Starter, find_executor, intercepting
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.signature import Numbers, signature_of, to_numbers

MAX_PLANS = 4096
_LOW_BITS = 63  # of an address: a launcher may ask about any alignment up to 64 bytes
_SCRATCH_ALIGNMENT = 512  # what torch's allocator gives
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype})


class Replayer(Executor, Protocol):
    """An executor whose calls are memoised."""

    plans: dict[tuple, Any]

    def starter(self, kernel: Kernel, signature: Mapping[str, Any]) -> Starter: ...


class Step(NamedTuple):
    start: Starter
    numbers: Numbers  # with each address as an offset into its tensor
    pointers: list[tuple[int, int]]  # a position in `numbers`, and that tensor


@dataclass(frozen=True, slots=True)
class Plan:
    """Tensors are numbered: the call's arguments, then the allocations."""

    allocations: list[tuple[tuple[int, ...], torch.dtype]]  # the results, then all the scratch memory as one
    steps: list[Step]
    result: int | tuple[int, ...] | None
    together: list[tuple[int, int, int]]  # two arguments that overlap, and the distance between their addresses
    apart: list[tuple[int, int, int, int]]  # two that do not, and the distances between which they would

    def admits(self, addresses: list[int]) -> bool:
        for a, b, distance in self.together:
            if addresses[a] - addresses[b] != distance:
                return False
        for a, b, low, high in self.apart:  # noqa: SIM110 (a generator takes twice the time)
            if low < addresses[a] - addresses[b] < high:
                return False
        return True

    def replay(self, executor: Executor, tensors: list[torch.Tensor], addresses: list[int]) -> Any:
        for shape, dtype in self.allocations:
            tensor = executor.empty(shape, dtype)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        for start, offsets, pointers in self.steps:
            numbers = offsets.copy()
            for position, owner in pointers:
                numbers[position] += addresses[owner]
            start(numbers, tensors)
        if isinstance(self.result, tuple):
            return tuple([tensors[index] for index in self.result])
        return None if self.result is None else tensors[self.result]


def memoised(function: Callable[..., Any], writes: Collection[str], names: Sequence[str]) -> Callable[..., Any]:
    """The operator writes some of its parameters, which are `names`, and returns None, a tensor or a tuple of them."""
    function = torch.no_grad()(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [call, *kwargs]
        tensors: list[torch.Tensor] = []
        addresses: list[int] = []
        has_key = _describe((*args, *kwargs.values()), parts, tensors, addresses)
        executor: Any = find_executor(tensors[0].device) if has_key and tensors else None
        if (plans := getattr(executor, "plans", None)) is None:
            return function(*args, **kwargs)
        key = tuple(parts)
        if (plan := plans.get(key)) is not None and plan.admits(addresses):
            return plan.replay(executor, tensors, addresses)

        family = _family(key)
        recorder = _Recorder(executor, rehearses=family not in plans)
        with intercepting(recorder, tensors[0].device):
            result = function(*args, **kwargs)
        arguments = [*zip(names, args, strict=False), *kwargs.items()]
        written = [name in writes for name, value in arguments for _ in tensors_in(value)]
        if (plan := recorder.plan(tensors, written, result)) is not None:
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plans[key], plans[family] = plan, None
        return result

    return call


class _Object(NamedTuple):
    """A cache or a set of weights. It is frozen, so it is described again only if a tensor gets other memory."""

    key: list[Any]
    tensors: list[torch.Tensor]
    addresses: list[int]


_objects: weakref.WeakKeyDictionary[Any, _Object] = weakref.WeakKeyDictionary()
_address_of = torch.Tensor.data_ptr


@functools.lru_cache(MAX_PLANS)
def _token_for(key: tuple) -> object:
    """Stands for the key, and is quicker to hash and to compare."""
    return object()


def _describe(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor], addresses: list[int]) -> bool:
    """Append to the three lists. False if a value is of a type that no operator takes."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            key += (kind, value)  # 1, 1.0 and True are equal, but not to the checks
        elif isinstance(value, torch.Tensor):
            address = value.data_ptr()
            key += (value.shape, value.stride(), value.dtype, value.device, address & _LOW_BITS)
            tensors.append(value)
            addresses.append(address)
        elif hasattr(kind, "__dataclass_fields__") and kind.__hash__ is object.__hash__:
            known = _objects.get(value)
            if known is None or list(map(_address_of, known.tensors)) != known.addresses:
                known = _Object([kind], [], [])
                if not _describe(vars(value).values(), *known):
                    return False
                known = _objects[value] = known._replace(key=[_token_for(tuple(known.key))])
            key += known.key
            tensors += known.tensors
            addresses += known.addresses
        elif isinstance(value, numbers.Real | tuple):
            key += (kind, value if isinstance(value, numbers.Real) else len(value))
            if isinstance(value, tuple) and not _describe(value, key, tensors, addresses):
                return False
        else:
            return False
    return True


def tensors_in(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    _describe([value], [], tensors, [])
    return tensors


def _family(key: tuple) -> tuple:
    """The key without first sizes, strides, ints and the floats' magnitudes. One call of a family rehearses for all."""

    def blurred(part: Any) -> Any:
        if isinstance(part, tuple):
            return part[1:] if isinstance(part, torch.Size) and len(part) > 1 else len(part)
        return (part > 0, part < 0) if isinstance(part, float) else part

    return ("family", *(blurred(part) for before, part in itertools.pairwise((None, *key)) if before is not int))


@dataclass
class _Recorder:
    """Passes everything on, and notes the allocations and the launches that start."""

    executor: Replayer
    rehearses: bool
    allocated: list[torch.Tensor] = dataclasses.field(default_factory=list)
    started: list[tuple[Kernel, dict[str, Any]]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.target = self.executor.target

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.allocated.append(self.executor.empty(shape, dtype))
        return self.allocated[-1]

    def prepare(self, kernel: Kernel, **arguments: Any) -> Callable[[], None]:
        launch = self.executor.prepare(kernel, **arguments)

        def start() -> None:
            self.started.append((kernel, arguments))
            launch()

        return start

    def rehearse(self, variants: Callable[[Executor], object]) -> None:
        if self.rehearses:
            self.executor.rehearse(variants)

    def plan(self, inputs: list[torch.Tensor], written: list[bool], result: Any) -> Plan | None:
        """None unless the call was all launches, on views of its arguments and its allocations."""
        results = tensors_in(result)
        given = {id(tensor): index for index, tensor in enumerate(inputs) if written[index]}
        made = [tensor for tensor in results if id(tensor) not in given]
        spans = [_span(tensor) for tensor in self.allocated]
        if not self.started or not all(tensor.is_contiguous() and _span(tensor) in spans for tensor in made):
            return None

        # For each stretch of memory: its tensor in the plan, and the address that that tensor would have had.
        numbered = [*inputs, *made]
        owners = [(_span(tensor), index, tensor.data_ptr()) for index, tensor in enumerate(numbered)]
        allocations, scratch = [(tuple(tensor.shape), tensor.dtype) for tensor in made], 0
        for span in spans:
            if all(span != _span(tensor) for tensor in made):
                owners.append((span, len(numbered), span.start - scratch))
                scratch += -(-len(span) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        allocations += [((scratch,), torch.uint8)] * (scratch > 0)

        steps = []
        for kernel, arguments in self.started:
            numbers, tensors = to_numbers(arguments)
            steps.append(Step(self.executor.starter(kernel, signature_of(arguments)), numbers, []))
            for position, tensor in tensors.items():
                if not (view := _span(tensor)):
                    numbers[position] = 0
                    continue
                holders = (owner for owner in owners if owner[0].start <= view.start and view.stop <= owner[0].stop)
                if (holder := next(holders, None)) is None:
                    return None
                numbers[position] -= holder[2]
                steps[-1].pointers.append((position, holder[1]))

        given |= {id(tensor): index for index, tensor in enumerate(made, len(inputs))}
        indices = tuple(given[id(tensor)] for tensor in results)
        shaped = indices if isinstance(result, tuple) else next(iter(indices), None)
        return Plan(allocations, steps, shaped, *_guards(inputs, written))


def _guards(inputs: list[torch.Tensor], written: list[bool]) -> tuple[list, list]:
    """A view could have come from either of two arguments that overlap, so those must keep their distance."""
    together, apart = [], []
    spans = [(index, span) for index, span in enumerate(map(_span, inputs)) if span]
    for (a, first), (b, second) in itertools.combinations(spans, 2):
        if first.start < second.stop and second.start < first.stop:
            together.append((a, b, first.start - second.start))
        elif written[a] or written[b]:
            apart.append((a, b, -len(first), len(second)))
    return together, apart


def _span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return range(start, start + (last + 1) * tensor.itemsize) if tensor.numel() else range(0)
