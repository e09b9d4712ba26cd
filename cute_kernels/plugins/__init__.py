"""Plugins for serving engines, which find them by their entry points.

vllm, sglang    an engine each. Only these import it
weights         an engine's MLA weights, read where they are
fused           the fused MLA layer on an engine's ragged batch
start_up        compiling a layer's kernels before the first request
"""
