"""Shared memory's 32 banks of 4 bytes (CUDA programming guide, on shared memory)."""

import functools

import numpy as np

BANKS = 32


@functools.lru_cache(maxsize=1 << 15)
def port_cycles(addresses: bytes, size: int, lanes: int) -> tuple[int, int]:
    """An access's cycles, and how many of them are conflicts. `addresses` are those of the `lanes` in that mask.

    Lanes are served in groups of 128 bytes. A group takes a cycle for each different word in its busiest bank.
    """
    words, group = max(size // 4, 1), BANKS // max(size // 4, 1)
    groups: dict[int, set[int]] = {}
    active = (lane for lane in range(32) if lanes >> lane & 1)
    for lane, address in zip(active, np.frombuffer(addresses, np.uint32).tolist(), strict=True):
        groups.setdefault(lane // group, set()).update(range(address // 4, address // 4 + words))
    cycles = sum(int(np.bincount([word % BANKS for word in touched]).max()) for touched in groups.values())
    return cycles, cycles - len(groups)
