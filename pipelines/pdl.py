"""Programmatic dependent launch: a kernel starts while the one before it in the stream is still running."""

import cutlass.cute as cute


def wait_for_inputs() -> None:
    """Block until every earlier kernel has finished.

    A warp calls this before it reads anything that an earlier kernel may write, and before it writes anything at all:
    torch's allocator may have given it memory that an earlier kernel still reads.
    """
    cute.arch.griddepcontrol_wait()


def let_next_kernel_start() -> None:
    """Call this only once TMEM is held. The next kernel could otherwise take the columns and then wait for this one."""
    cute.arch.griddepcontrol_launch_dependents()
