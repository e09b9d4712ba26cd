"""DeepSeek-V4's attention layer. docs/deepseek-v4.md shows its use; start at `attention.py`.

    step        where a step's tokens stand, and the slots that follow from that
    cache       what a layer keeps: two rings for each request, and pages of compressed keys
    weights     a checkpoint's tensors, checked and cut to one rank
    window      the last tokens' rows
    compressor  a group of tokens → one row
    indexer     which of those rows a token attends to
    rows        the norm and RoPE, and a write that skips invalid slots

Attention, the selection and the writing of its rows are our kernels. The rest is stock PyTorch, and
none of it reads a tensor on the host.
"""
