"""What a DeepSeek-V4 layer keeps between steps."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from cute_kernels.formats import FORMATS, INDEX_CHANNELS, INDEX_PAGE_STEP, LATENT, UE8M0
from cute_kernels.models import V4Kind
from cute_kernels.ops import checks
from cute_kernels.ops.checks import check_tensor
from cute_kernels.ops.indexer.cache import IndexCache
from cute_kernels.ops.mla.cache import MlaCache

WIDTHS = (LATENT, 0)  # of a row that is both key and value, as `MlaCache` gives them


@dataclass(frozen=True, eq=False, kw_only=True)
class V4Cache:
    """A ring holds a request's last tokens, each at its position modulo the ring's size.

    Only compressed keys are paged, so only they grow with the context.
    """

    page_size: int  # the tokens that an entry of the block table stands for
    window: MlaCache  # each of its pages is a ring
    compressed: MlaCache | None = None  # its pages have page_size / ratio rows
    index_keys: IndexCache | None = None  # and so have these
    # Rings [requests, size, channels] of what each compressor has projected.
    projected: torch.Tensor | None = None
    index_projected: torch.Tensor | None = None

    @classmethod
    def allocate(
        cls,
        kind: V4Kind,
        pages: int,
        page_size: int,
        *,
        requests: int,
        drafts: int,
        format: str,
        compressed_format: str,
        index_format: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        sizes = {"pages": pages, "page_size": page_size, "requests": requests}
        for name, size in sizes.items():
            checks.check_instance(name, size, int)
            checks.check_optional_int(name, size, least=1)
        checks.check_instance("drafts", drafts, int)
        checks.check_optional_int("drafts", drafts, least=0)
        _check_page_size(kind, page_size)
        for name in (format, compressed_format):
            _check_range(name, dtype)
        options: dict[str, Any] = {"dtype": dtype, "device": device}

        def rings(width: int) -> torch.Tensor:
            shape = (requests, span_of(kind) + drafts, _projected_channels(kind, width))
            return torch.zeros(shape, **options)

        ring_size = kind.window + drafts
        window = MlaCache.allocate(requests, ring_size, format, widths=WIDTHS, **options)
        cache = cls(page_size=page_size, window=window)
        if kind.ratio:
            keys = page_size // kind.ratio
            compressed = MlaCache.allocate(pages, keys, compressed_format, widths=WIDTHS, **options)
            cache = replace(cache, compressed=compressed, projected=rings(LATENT))
        if kind.topk is not None:
            index_keys = IndexCache.allocate(pages, keys, index_format, device=device)
            cache = replace(cache, index_keys=index_keys, index_projected=rings(INDEX_CHANNELS))
        return cache

    @property
    def requests(self) -> int:
        return self.window.pages

    @property
    def device(self) -> torch.device:
        return self.window.device

    def check(self, kind: V4Kind, dtype: torch.dtype) -> None:
        """Check that a layer can use it, before any of its parts is written."""
        _check_page_size(kind, self.page_size)
        _check_rows("cache.window", self.window, dtype)
        if self.window.pool is None or self.window.page_size < kind.window:
            raise ValueError(
                f"cache.window must view one pool, with pages of {kind.window} rows or more"
            )
        if not kind.ratio:
            return
        compressed = _check_rows("cache.compressed", self.compressed, dtype)
        self._check_compressor(kind, "projected", "compressed", LATENT, dtype)
        if kind.topk is None:
            return
        checks.check_instance("cache.index_keys", self.index_keys, IndexCache)
        assert self.index_keys is not None
        self._check_compressor(kind, "index_projected", "index_keys", INDEX_CHANNELS, dtype)
        if self.index_keys.pages != compressed.pages or self.index_keys.hadamard:
            raise ValueError(
                f"cache.index_keys must have the {compressed.pages} pages of cache.compressed, "
                "and no Hadamard turn"
            )

    def _check_compressor(
        self, kind: V4Kind, rings_name: str, keys_name: str, width: int, dtype: torch.dtype
    ) -> None:
        rings = getattr(self, rings_name)
        keys = getattr(self, keys_name)
        shape = (self.requests, "size", _projected_channels(kind, width))
        check_tensor(f"cache.{rings_name}", rings, (dtype,), shape)
        if rings.shape[1] < span_of(kind):
            raise ValueError(
                f"cache.{rings_name} has rings of {rings.shape[1]} tokens; "
                f"this layer needs {span_of(kind)}"
            )
        if keys.pages == 0 or keys.page_size * kind.ratio != self.page_size:
            raise ValueError(
                f"cache.{keys_name} has {keys.pages} pages of {keys.page_size} keys; "
                f"this layer needs pages of {self.page_size // kind.ratio}"
            )
        if keys.device != self.device or rings.device != self.device:
            raise ValueError(f"cache.{keys_name} and cache.{rings_name} must be on {self.device}")


def span_of(kind: V4Kind) -> int:
    """The tokens that one compressed key draws on."""
    return kind.ratio * (2 if kind.overlaps else 1)


def _projected_channels(kind: V4Kind, width: int) -> int:
    """A token has values and gates for each of the compressed keys that draw on it."""
    return 2 * width * (2 if kind.overlaps else 1)


def _check_range(format: str, dtype: torch.dtype) -> None:
    """Attention would refuse this too, but only after a step has written its rows."""
    checks.check_choice("format", format, FORMATS)
    if dtype is torch.float16 and FORMATS[format].element_of("scale") == UE8M0:
        raise ValueError(
            f"the layer is torch.float16, whose range does not hold {format!r} rows; "
            "it must be torch.bfloat16, or have another format"
        )


def _check_page_size(kind: V4Kind, page_size: int) -> None:
    multiple = max(kind.ratio, 1) * (1 if kind.topk is None else INDEX_PAGE_STEP)
    if page_size % multiple:
        raise ValueError(
            f"page_size is {page_size}; with {kind.ratio} tokens to a compressed key, "
            f"this layer needs a multiple of {multiple}"
        )


def _check_rows(name: str, cache: MlaCache | None, dtype: torch.dtype) -> MlaCache:
    checks.check_instance(name, cache, MlaCache)
    assert cache is not None
    if cache.widths != WIDTHS:
        raise ValueError(
            f"{name} has {cache.format!r} rows with a separate rotary part; "
            f"they must be {LATENT} wide, and both key and value"
        )
    cache.check_writable(dtype)
    return cache
