"""Memoises an operator, so that a warm call skips its checks and its launcher.

The first call is recorded (recorder.py) as a plan of its allocations and launches. Later calls with
the same key (keys.py) replay that plan (replay.py) with their own addresses and floats.

That is sound because checks and launchers read no tensor, and keep to these rules:

- Decide only from shapes, strides, dtypes, devices, plain values and alignment up to 64 bytes,
  which the key holds, and from overlaps and `has_room`, which the plan's guards hold.
- Allocate with `executor.empty`, and give kernels only views of that and of the arguments. A call
  that runs any other torch operator, or launches nothing, gets no plan and is slow each time.
- Use only arithmetic and comparisons on a float argument: see floats.py.
"""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from cute_kernels.runtime import memory
from cute_kernels.runtime.executor import Executor, intercepting
from cute_kernels.runtime.floats import Tape
from cute_kernels.runtime.keys import extend_key, family_of, tensors_in
from cute_kernels.runtime.recorder import Recorder

MAX_PLANS = 4096  # keys in an executor's table
_MAX_VARIANTS = 8  # plans with one key, which differ in their guards
_lottery = random.Random(0)


def memoised(
    function: Callable[..., Any],
    writes: Collection[str],
    names: Sequence[str],
    find_executor: Callable[[torch.device], Executor | None],
    *,
    calls_operators: bool = False,
) -> Callable[..., Any]:
    """Wrap an operator that returns None, a tensor or a tuple of tensors.

    `names` are its parameters in order, and `writes` those whose tensors it writes. A function
    that `calls_operators` is recorded only once for a key that gives no plan. After that it just
    runs, and its operators replay their own plans.
    """
    function = torch.no_grad()(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Down to the replay this is the whole host time of a warm call, which
        # scripts/speed/host_time.py measures. So it fills plain lists, and calls few functions.
        parts: list[Any] = [call, *kwargs]
        tensors: list[torch.Tensor] = []
        addresses: list[int] = []
        floats: list[float] = []
        has_key = extend_key((*args, *kwargs.values()), parts, tensors, addresses, floats)
        executor: Any = find_executor(tensors[0].device) if has_key and tensors else None
        plans = getattr(executor, "plans", None)
        if plans is None:
            return function(*args, **kwargs)
        key = tuple(parts)
        variants = plans.get(key, ())
        for plan in variants:
            if plan.admits(tensors, addresses) and (values := plan.tape.replay(floats)) is not None:
                return plan.replay(executor, tensors, addresses, values)
        if calls_operators and not variants and key in plans:
            return function(*args, **kwargs)

        # A family's entry holds no plans. It only says that one of its calls has rehearsed.
        family = family_of(key, floats)
        recorder = Recorder(executor, Tape(floats), rehearses=family not in plans)
        with intercepting(recorder, tensors[0].device):
            result = recorder.run(function, args, kwargs)
        arguments = [*zip(names, args, strict=False), *kwargs.items()]
        is_written = [name in writes for name, value in arguments for _ in tensors_in(value)]
        plan = recorder.plan(tensors, is_written, result)
        if plan is not None:
            _keep(plans, {key: (plan, *variants)[:_MAX_VARIANTS], family: ()})
        elif calls_operators:
            _keep(plans, {key: variants, family: ()})
        return result

    return call


def has_room(executor: Executor, view: torch.Tensor, size: int) -> bool:
    """Whether a view's storage has `size` bytes from the view's start on.

    No key holds that, so a launcher must ask it here, where a recorder hears the question.
    """
    if isinstance(executor, Recorder):
        executor.note_room(view, size)
    return memory.room(view) >= size


def _keep(plans: dict[tuple, Any], entries: dict[tuple, Any]) -> None:
    # A full table drops entries at random. A server's calls come round in turn, so the one that was
    # used longest ago is the next that is needed.
    while len(plans) + sum(key not in plans for key in entries) > MAX_PLANS:
        plans.pop(_lottery.choice(list(plans)), None)
    plans.update(entries)
