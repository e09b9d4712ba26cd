"""FlashInfer 0.7.8's call for DeepSeek-V4 and V4.1. It has two forms.

one table   Its first 128 columns are the window's, and seq_lens bounds them. The others name
            compressed keys. sparse_topk_lens counts both. This is its form on SM100.
two tables  Each pool has its own indices and lengths. This is its form on SM120, and the only
            one with swa_topk_lens.
"""

from typing import Any, cast

import torch

from cute_kernels.compat.common import WITHOUT_ROPE, require, split_query, widened, wrap_pool
from cute_kernels.compat.query_tokens import QueryTokens, shaped
from cute_kernels.formats import FORMATS
from cute_kernels.ops.checks import INDICES, check_instance, check_tensor
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.mla.sparse import sparse_mla
from cute_kernels.ops.registry import replayed

WINDOW = 128

# By kv_cache_format, those of the window's pool and of the compressed keys', if they have scales.
_FORMATS = {
    "fp8": ("fp8_ds_v4", "fp8_ds_v4"),
    "fp8_dsv41": ("mxfp8_ds_v41_split", "mxfp8_ds_v41_split"),
    "fp8_dsv41_fp4_ca": ("mxfp8_ds_v41_split", "nvfp4_ds_v41_split"),
    "fp8_dsv41_inline": ("mxfp8_ds_v41", "mxfp8_ds_v41"),
    "fp8_dsv41_inline_fp4_ca": ("mxfp8_ds_v41", "nvfp4_ds_v41"),
}
_BACK_ENDS = ("auto", "specialized", "trtllm-gen", "cute-dsl", "sparse", "cake")


def trtllm_batch_decode_sparse_mla_dsv4(
    query: torch.Tensor,
    swa_kv_cache: torch.Tensor,
    workspace_buffer: torch.Tensor | None,
    sparse_indices: torch.Tensor | None = None,
    compressed_kv_cache: torch.Tensor | None = None,
    sparse_topk_lens: torch.Tensor | None = None,
    seq_lens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    bmm1_scale: float | torch.Tensor = 1.0,
    bmm2_scale: float | torch.Tensor = 1.0,
    sinks: torch.Tensor | None = None,
    kv_layout: str = "HND",
    cum_seq_lens_q: torch.Tensor | None = None,
    max_q_len: int | None = None,
    enable_pdl: bool | None = None,
    swa_topk_lens: torch.Tensor | None = None,
    extra_sparse_indices: torch.Tensor | None = None,
    extra_sparse_topk_lens: torch.Tensor | None = None,
    backend: str = "auto",
    hca_swa_indices: torch.Tensor | None = None,
    hca_compressed_block_tables: torch.Tensor | None = None,
    hca_seq_lens: torch.Tensor | None = None,
    hca_is_causal: bool = True,
    hca_use_persistent: bool = False,
    hca_sparse_indices_format: str | None = None,
    remapped_sparse_indices_buffer: torch.Tensor | None = None,
    sparse_indices_are_storage_offsets: bool | None = None,
    dsv4_inv_rope_cos_sin_cache: torch.Tensor | None = None,
    dsv4_output_scale: torch.Tensor | None = None,
    sparse_topk_lens_offset: int = 0,
    multi_ctas_kv_counter_buffer: torch.Tensor | None = None,
    *,
    kv_cache_format: str = "fp8",
) -> torch.Tensor:
    """Query rows past the end of sparse_indices are padding, and their output is not written.

    seq_lens may be None if the window's unused columns hold -1, and that saves launches.
    """
    require(
        hca_swa_indices=(hca_swa_indices, None),
        hca_compressed_block_tables=(hca_compressed_block_tables, None),
        hca_seq_lens=(hca_seq_lens, None),
        hca_is_causal=(hca_is_causal, True),
        hca_sparse_indices_format=(hca_sparse_indices_format, None, "compressed-page-aligned"),
        dsv4_inv_rope_cos_sin_cache=(dsv4_inv_rope_cos_sin_cache, None),
        dsv4_output_scale=(dsv4_output_scale, None),
    )
    if backend not in _BACK_ENDS:
        require(backend=(backend, *_BACK_ENDS))
    if swa_topk_lens is not None:
        require(
            sparse_topk_lens=(sparse_topk_lens, None),
            sparse_topk_lens_offset=(sparse_topk_lens_offset, 0),
        )
        counts: torch.Tensor | None = swa_topk_lens
        extra_counts = extra_sparse_topk_lens
    else:
        extra_counts = _compressed_counts(
            sparse_topk_lens, extra_sparse_topk_lens, sparse_topk_lens_offset
        )
        counts = _window_counts(query, sparse_indices, seq_lens, cum_seq_lens_q, max_q_len)
        if backend == "cake":  # only there may a length end within the window
            total = extra_counts + WINDOW
            counts = total if counts is None else total.minimum(counts[: len(total)])
    return _attend(
        widened(query),
        swa_kv_cache,
        sparse_indices,
        counts,
        compressed_kv_cache,
        extra_sparse_indices,
        extra_counts,
        swa_topk_lens is not None,
        kv_layout,
        kv_cache_format,
        sparse_indices_are_storage_offsets,
        bmm1_scale,
        bmm2_scale,
        sinks,
        out,
    )


def _compressed_counts(with_window: Any, without: Any, offset: int) -> torch.Tensor:
    if without is None:
        name, lengths, offset = "sparse_topk_lens", with_window, offset - WINDOW
    else:
        require(sparse_topk_lens=(with_window, None))
        name, lengths = "extra_sparse_topk_lens", without
    if type(lengths) is not torch.Tensor or lengths.dtype not in INDICES or lengths.ndim != 1:
        check_tensor(name, lengths, INDICES, ("tokens",))
    return lengths + offset if offset else lengths


def _window_counts(
    query: torch.Tensor,
    indices: torch.Tensor | None,
    seq_lens: torch.Tensor | None,
    starts: torch.Tensor | None,
    max_q_len: int | None,
) -> torch.Tensor | None:
    """Returns a count for each of the query's tokens, or at least for each row of the table."""
    if seq_lens is None:
        return None
    tokens = QueryTokens(query, starts)
    if max_q_len == 1 and isinstance(indices, torch.Tensor) and indices.shape[0] == tokens.requests:
        tokens.check_per_request("seq_lens", seq_lens)
        return seq_lens  # each request has one token
    return tokens.visible("seq_lens", seq_lens)


@replayed("trtllm_batch_decode_sparse_mla_dsv4", writes=("out",))
def _attend(
    query: torch.Tensor,
    pool: torch.Tensor,
    indices: Any,
    counts: torch.Tensor | None,
    extra_pool: Any,
    extra_indices: torch.Tensor | None,
    extra_counts: torch.Tensor | None,
    has_two_tables: bool,
    layout: str,
    format: str,
    are_offsets: bool | None,
    softmax_scale: float | torch.Tensor,
    out_scale: float | torch.Tensor,
    sinks: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    require(kv_layout=(layout, "HND", "NHD"), kv_cache_format=(format, *_FORMATS))
    check_instance("query", query, torch.Tensor)
    split_query("query", query, WITHOUT_ROPE, *("batch", "tokens")[query.ndim != 4 :])
    if out is not None:
        check_tensor("out", out, (query.dtype,), query.shape)
    check_tensor("sparse_indices", indices, INDICES, (..., "tokens", "topk"))
    leading = _tokens_in_table(query, indices)
    if not has_two_tables:
        check_tensor("sparse_indices", indices, INDICES, ("tokens", "topk"))
        if indices.shape[1] < WINDOW or (extra_indices is not None and indices.shape[1] > WINDOW):
            raise ValueError(
                f"sparse_indices has {indices.shape[1]} columns; it must start with the window's "
                f"{WINDOW}, and beside extra_sparse_indices have no more"
            )
        if extra_indices is None:
            indices, extra_indices = indices[:, :WINDOW], indices[:, WINDOW:]
        counts = None if counts is None else counts[: leading.numel()]

    window_format, extra_format = _FORMATS[format]
    if "inline" in format:  # FlashInfer always counts those rows through any padding
        are_offsets = True
    elif has_two_tables:
        are_offsets = bool(are_offsets)
    options: dict[str, Any] = {"counts": _shaped_if_given("swa_topk_lens", counts, leading)}
    if extra_indices is not None:
        lengths_name = "extra_sparse_topk_lens" if has_two_tables else "sparse_topk_lens"
        options |= {
            "extra_cache": _wrap(
                "compressed_kv_cache", extra_pool, layout, extra_format, are_offsets
            ),
            "extra_indices": shaped("extra_sparse_indices", extra_indices, leading, "topk"),
            "extra_counts": _shaped_if_given(lengths_name, extra_counts, leading),
        }
    else:
        require(extra_sparse_topk_lens=(extra_counts, None))

    is_padded = leading[0] < len(query)
    if is_padded and out is None:
        out = torch.zeros_like(query, memory_format=torch.contiguous_format)
    result = sparse_mla(
        query[: leading[0]],
        None,
        _wrap("swa_kv_cache", pool, layout, window_format, are_offsets),
        shaped("sparse_indices", indices, leading, "topk"),
        softmax_scale=softmax_scale,
        out_scale=out_scale,
        sinks=sinks,
        out=None if out is None else out[: leading[0]],
        **options,
    )
    return cast(torch.Tensor, result) if out is None else out


def _tokens_in_table(query: torch.Tensor, indices: torch.Tensor) -> torch.Size:
    """Returns the shape of the query's tokens that the table has rows for."""
    rows = indices.shape[:-1].numel()
    inner = query.shape[1:-2]  # a dense query's tokens in one request
    requests, rest = divmod(rows, max(inner.numel(), 1))
    if rest or requests > len(query):
        raise ValueError(
            f"sparse_indices has {rows} rows; it must have one for each token of the query's first "
            f"requests, and those are {list(query.shape[:-2])}"
        )
    return torch.Size((requests, *inner))


def _shaped_if_given(name: str, counts: Any, leading: torch.Size) -> Any:
    return None if counts is None else shaped(name, counts, leading)


def _wrap(
    name: str, pool: torch.Tensor, layout: str, packed_format: str, are_offsets: bool | None
) -> MlaCache:
    """With `are_offsets`, an index counts rows from the pool's start, through any padding."""
    check_instance(name, pool, torch.Tensor)
    if pool.ndim == 4:
        head_dim = 1 if layout == "HND" else 2
        if pool.shape[head_dim] != 1:
            raise ValueError(
                f"{name} has shape {list(pool.shape)}; as {layout} it has several heads"
            )
        pool = pool.squeeze(head_dim)
    check_tensor(name, pool, (pool.dtype,), ("pages", "page", "row"))
    cache = wrap_pool(name, pool, WITHOUT_ROPE, is_split=FORMATS[packed_format].keeps_scales_apart)
    if cache.block_scales is not None and cache.format != packed_format:
        raise ValueError(
            f"{name} has rows of {pool.shape[2]} bytes; "
            f"by kv_cache_format they must have {FORMATS[packed_format].width}"
        )

    pages, page_size, width = pool.shape
    page_stride, row_stride, _ = pool.stride()
    if pages <= 1 or page_stride == page_size * row_stride or are_offsets is False:
        return cache
    if are_offsets is None:
        raise ValueError(
            f"sparse_indices_are_storage_offsets is None; the pages of {name} are padded apart, "
            "so it must say whether an index counts the padding"
        )
    if page_stride % row_stride or FORMATS[cache.format].keeps_scales_apart:
        raise ValueError(
            f"{name} has strides {list(pool.stride())}; for indices that count its padding, "
            "its pages must be a whole number of rows apart, each with its own scales"
        )
    rows = (pages - 1) * (page_stride // row_stride) + page_size
    return wrap_pool(
        name, pool.as_strided((rows, 1, width), (row_stride, row_stride, 1)), WITHOUT_ROPE
    )
