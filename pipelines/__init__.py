"""Device helpers that every kernel shares. They run while a kernel is traced, and know no operator.

Shared-memory and TMEM locations are plain Int32 addresses. Objects are frozen dataclasses, which the DSL lets through
its loops and branches untouched; what must change at run time lives in `memory.Registers`.

Helpers that wait or touch memory are `dsl_user_op`s, so that a profiler or a fault report shows the line that called
them.
"""
