"""`MlaCache`: checked views of a paged MLA cache."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch

from cute_kernels import formats
from cute_kernels.formats import E4M3, FORMATS, INT8, MLA_WIDTHS, Element, Format, Part, Row
from cute_kernels.ops import checks
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.saved import saved_as
from cute_kernels.reference.cache import CacheViews, OptionalScale
from cute_kernels.runtime.memory import padded_zeros

LAYOUTS = ("PA_BSND", "PA_NZ", "BNSD")
SCALE_RULES = ("pow2", "amax")

# What a quantised part may be given as: the type of some format, or bytes.
_FORMAT_DTYPES = dict.fromkeys(
    each.dtype for each in FORMATS.values() if each.dtype and not each.blocks
)
_CODES = (*_FORMAT_DTYPES, torch.uint8)


@saved_as("cute_kernels.ops.cache")
@dataclass(frozen=True, eq=False, init=False)
class MlaCache(CacheViews):
    """A paged MLA cache, as strided views that are never copied. docs/mla.md has the formats.

    latent is [pages, page, 512 or 256] and rope [pages, page, 64], or None beside 512; a head
    dimension of 1 is accepted, and uint8 means e4m3. scale is None for 1, a scalar, one for each
    channel, or [pages, page, groups] per token and group of 128 channels. The formats that have
    block scales come only from `wrap` and `allocate`.
    """

    row: Row = field(kw_only=True)  # what the kernels are compiled for
    pool: torch.Tensor | None = None  # what `wrap` or `allocate` cut the views from

    # A model may build a cache inside `torch.compile`, so this and `wrap` must stay traceable.
    def __init__(
        self,
        latent: torch.Tensor,
        rope: torch.Tensor | None,
        scale: OptionalScale = None,
        *,
        rope_scale: OptionalScale = None,
        layout: str = "PA_BSND",
        scale_rule: str = "pow2",
    ) -> None:
        checks.check_choice("layout", layout, LAYOUTS)
        checks.check_choice("scale_rule", scale_rule, SCALE_RULES)
        latent, rope = _checked_parts(latent, rope, layout)

        # An 8-bit rotary part takes the latent's scale, unless it is given another.
        is_rope_8bit = rope is not None and rope.dtype in _CODES
        shares_scale = is_rope_8bit and (rope_scale is None or rope_scale is scale)
        scale = _checked_scale("scale", scale, latent, may_be_per_token=True)
        is_scalar = scale is None or scale.ndim == 0
        if rope is None:
            if rope_scale is not None:
                raise ValueError("rope_scale was given, but the rows have no rotary part")
        elif not shares_scale:
            rope_scale = _checked_scale("rope_scale", rope_scale, rope, may_be_per_token=False)
        elif scale is None or is_scalar:
            rope_scale = scale
        else:
            raise ValueError(
                f"rope is 8-bit and scale has shape {list(scale.shape)}; give rope_scale as well"
            )
        checks.common_device(latent=latent, rope=rope, scale=scale, rope_scale=rope_scale)
        super().__init__(latent, rope, scale, rope_scale, layout, scale_rule)
        is_uniform = rope is None or (shares_scale and rope.dtype is latent.dtype)
        self._describe(has_one_scale=is_uniform and is_scalar)

    @classmethod
    def wrap(
        cls,
        pool: torch.Tensor,
        format: str,
        scale: OptionalScale = None,
        *,
        rope_scale: OptionalScale = None,
        scale_rule: str = "pow2",
    ) -> Self:
        """View an engine's [pages, page, row] pool.

        `scale_rule` says how scales are written, in a format that has them in its rows.
        """
        return cls._from_pool(pool, format, scale, rope_scale, "PA_BSND", scale_rule)

    @classmethod
    def allocate(
        cls,
        pages: int,
        page_size: int,
        format: str,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        scale: OptionalScale = None,
        rope_scale: OptionalScale = None,
        layout: str = "PA_BSND",
        scale_rule: str = "pow2",
        widths: tuple[int, int] | None = None,
    ) -> Self:
        """Returns a zeroed cache. `dtype` is the element type of the "auto" format.

        `widths` are the latent and rotary channels, if they are not the format's usual ones.
        """
        checks.check_choice("format", format, FORMATS)
        checks.check_choice("layout", layout, LAYOUTS)
        if pages < 0 or page_size < 1:
            raise ValueError(
                f"pages is {pages} and page_size is {page_size}; they must be at least 0 and 1"
            )
        described = _with_widths(FORMATS[format], widths)
        if described.dtype is None and dtype not in FLOATS:
            raise TypeError(
                f"dtype is {dtype}; it must be one of {FLOATS}. "
                "An 8-bit cache is chosen by its format"
            )

        def zeros(width: int, element: Element | None) -> torch.Tensor:
            stored = dtype if element is None else element.dtype
            return padded_zeros((pages, page_size, width), stored, device)

        if layout != "PA_NZ":
            pool = _zeroed_pool(described, pages, page_size, described.dtype or dtype, device)
            return cls._from_pool(pool, format, scale, rope_scale, layout, scale_rule)

        # Each part's page must be contiguous, so the parts cannot be columns of one pool.
        if described.has_scales:
            raise ValueError(f"layout is 'PA_NZ'; an {format} cache must be 'PA_BSND' or 'BNSD'")
        parts = {each.name: zeros(each.length, each.element) for each in described.fields}
        latent = parts["latent"]
        rope = parts.get("rope")
        return cls(latent, rope, scale, rope_scale=rope_scale, layout=layout, scale_rule=scale_rule)

    @property
    def device(self) -> torch.device:
        return self.latent.device

    @property
    def widths(self) -> tuple[int, int]:
        """The channels of a query's latent part, and of its rotary part or else 0."""
        return self.row.value_channels, self.row.key_channels - self.row.value_channels

    @property
    def written_parts(self) -> tuple[str, ...]:
        """The fields that a new row changes."""
        parts = {
            "latent": self.latent,
            "rope": self.rope,
            "scale": self.token_scales,
            "block_scales": self.block_scales,
        }
        return tuple(name for name, part in parts.items() if part is not None)

    def read(
        self, slots: torch.Tensor, precision: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        views = self
        if self.pool is not None and torch.compiler.is_compiling():
            # A graph that writes the pool cannot also take views of other types as its inputs.
            has_own = FORMATS[self.format].has_scales
            scale, rope_scale = (None, None) if has_own else (self.scale, self.rope_scale)
            views = MlaCache._from_pool(
                self.pool, self.format, scale, rope_scale, self.layout, self.scale_rule
            )
        return CacheViews.read(views, slots, precision)

    def check_writable(self, dtype: torch.dtype) -> None:
        """Check that rows of `dtype` can be written."""
        if not self.row.value.element.is_quantised:
            check_tensor("cache.latent", self.latent, (dtype,), (...,))
        for name in self.written_parts:
            checks.check_writable(f"cache.{name}", getattr(self, name))

    def __getstate__(self) -> dict[str, Any]:
        """Save only tensors and plain values, which torch loads with `weights_only=True`."""
        if self.pool is not None and FORMATS[self.format].has_scales:
            # torch saves no views of one storage that have different types.
            names = ("pool", "format", "layout", "scale_rule")
            return {name: getattr(self, name) for name in names}
        saved = {name: value for name, value in vars(self).items() if name != "row"}
        return saved | {"has_one_scale": self.row.has_one_scale}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if "latent" not in saved:
            vars(self).update(vars(self._from_pool(scale=None, rope_scale=None, **saved)))
            return
        fields = {name: value for name, value in saved.items() if name != "has_one_scale"}
        vars(self).update(fields)
        self._describe(saved["has_one_scale"])
        if "format" in saved:  # the first release's files have none, and keep the nearest
            object.__setattr__(self, "format", saved["format"])

    @classmethod
    def _from_pool(
        cls,
        pool: torch.Tensor,
        format: str,
        scale: OptionalScale,
        rope_scale: OptionalScale,
        layout: str,
        scale_rule: str,
    ) -> Self:
        checks.check_choice("format", format, FORMATS)
        pool = _without_head(pool)
        described = _format_of_pool(FORMATS[format], pool)
        views = _fields_of(pool, described)
        if described.has_scales and (scale is not None or rope_scale is not None):
            raise ValueError(
                f"a scale was given, but {format} rows hold their own scales; it must be None"
            )

        if described.blocks is None:
            cache = cls(
                views["latent"],
                views.get("rope"),
                views.get("scale", scale),
                rope_scale=rope_scale,
                layout=layout,
                scale_rule=scale_rule,
            )
        else:
            cache = cls._with_blocks(views, described, layout, scale_rule)
        object.__setattr__(cache, "pool", pool)
        object.__setattr__(cache, "format", format)
        return cache

    @classmethod
    def _with_blocks(
        cls, views: dict[str, torch.Tensor], format: Format, layout: str, scale_rule: str
    ) -> Self:
        checks.check_choice("layout", layout, ("PA_BSND", "BNSD"))
        if scale_rule != "pow2":
            raise ValueError(
                f"scale_rule is {scale_rule!r}; {format.name} has a rule of its own, "
                "so leave it out"
            )
        cache = object.__new__(cls)
        CacheViews.__init__(
            cache, views["latent"], views.get("rope"), layout=layout, block_scales=views["scale"]
        )
        object.__setattr__(cache, "row", formats.row_with_blocks(format))
        return cache

    def _describe(self, has_one_scale: bool) -> None:
        """Set `row` and the nearest `format`.

        One scalar for the whole row factors out of both products, so the row need not mention it.
        Any other static scale is described as one for each channel, even if it is a scalar.
        """
        groups = None if self.token_scales is None else self.token_scales.shape[2]
        latent_by_channel = self.scale is not None and groups is None and not has_one_scale
        rope_by_channel = self.rope_scale is not None and not has_one_scale
        latent = Part.of("latent", self.latent, groups, by_channel=latent_by_channel)
        rope = [] if self.rope is None else [Part.of("rope", self.rope, by_channel=rope_by_channel)]
        row = Row(keys=(latent, *rope), value=latent)
        object.__setattr__(self, "row", row)
        object.__setattr__(self, "format", formats.nearest_format(row))


def _without_head(part: torch.Tensor) -> torch.Tensor:
    """Drop the single KV head, which engines put before or after the page's rows."""
    if isinstance(part, torch.Tensor) and part.ndim == 4:
        return part.squeeze(2 if part.shape[2] == 1 else 1)
    return part


def _with_widths(format: Format, widths: tuple[int, int] | None) -> Format:
    for variant in format.variants:
        if widths is None or tuple(widths) == variant.widths:
            return variant
    possible = " or ".join(str(variant.widths) for variant in format.variants)
    raise ValueError(f"widths is {widths}; for {format.name!r} it must be {possible}")


def _format_of_pool(format: Format, pool: torch.Tensor) -> Format:
    """Check a pool, and return the format at the width that its rows have."""
    dtypes = FLOATS if format.dtype is None else dict.fromkeys((format.dtype, torch.uint8))
    variants = format.variants
    widths = " or ".join(str(variant.width) for variant in variants)
    check_tensor("pool", pool, dtypes, ("pages", "page", widths))
    if pool.shape[1] == 0:
        raise ValueError(f"pool has shape {list(pool.shape)}; a page must hold at least one row")
    for variant in variants:
        if variant.width == pool.shape[2]:
            return variant
    raise ValueError(f"pool has shape {list(pool.shape)}; it must be [pages, page, {widths}]")


def _fields_of(pool: torch.Tensor, format: Format) -> dict[str, torch.Tensor]:
    """Returns a typed view [pages, page, ·] of each field. Block scales stay bytes."""
    rows = pool
    views = {}
    if format.keeps_scales_apart:
        if not pool[:1].is_contiguous():
            raise ValueError(
                f"pool has strides {list(pool.stride())}; each {format.name} page must be "
                "contiguous, since its scales follow all its rows"
            )
        page_size = pool.shape[1]
        scale_bytes = format.length_of("scale")
        row_bytes = format.width - scale_bytes
        pages = pool.flatten(1)
        rows = pages[:, : page_size * row_bytes].unflatten(1, (page_size, row_bytes))
        views["scale"] = pages[:, page_size * row_bytes :].unflatten(1, (page_size, scale_bytes))
    checks.check_bulk("pool", rows)

    for each, columns in format.columns():
        view = views.get(each.name, rows[..., columns])
        stays_bytes = each.name == "scale" and format.blocks is not None
        if each.element is not None and each.element.dtype is not pool.dtype and not stays_bytes:
            view = view.view(each.element.dtype)
        views[each.name] = view
    return views


def _zeroed_pool(
    format: Format,
    pages: int,
    page_size: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
) -> torch.Tensor:
    """Returns a pool whose pages are a whole number of rows apart, as TMA's gathers need."""
    size = page_size * format.width
    scales_apart = format.length_of("scale") if format.keeps_scales_apart else 0
    padding = -size % (format.width - scales_apart)
    if padding == 0:
        return padded_zeros((pages, page_size, format.width), dtype, device)
    padded = padded_zeros((pages, size + padding), dtype, device)
    # Any other view would drop the padding from a single page's stride, which copies of it keep.
    return padded.as_strided((pages, page_size, format.width), (size + padding, format.width, 1))


def _checked_parts(
    latent: torch.Tensor, rope: torch.Tensor | None, layout: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns both as [pages, page, channels], with bytes viewed as the type that they hold."""
    latent = _without_head(latent)
    rope_width = 0 if rope is None else formats.ROPE
    widths = [width for width, beside in MLA_WIDTHS if beside == rope_width]
    described = " or ".join(map(str, widths))
    check_tensor("latent", latent, (*FLOATS, *_CODES), ("pages", "page", described))
    if latent.shape[2] not in widths:
        raise ValueError(
            f"latent has shape {list(latent.shape)}; it must be [pages, page, {described}]"
        )
    if latent.shape[1] == 0:
        raise ValueError(
            f"latent has shape {list(latent.shape)}; a page must hold at least one row"
        )
    _check_strides("latent", latent, layout)
    if latent.dtype is torch.uint8:
        latent = latent.view(E4M3.dtype)
    if rope is None:
        return latent, None

    rope = _without_head(rope)
    check_tensor("rope", rope, (*FLOATS, *_CODES), (*latent.shape[:2], rope_width))
    _check_strides("rope", rope, layout)
    if rope.dtype is torch.uint8:
        rope = rope.view(INT8.dtype if latent.dtype is INT8.dtype else E4M3.dtype)
    return latent, rope


def _check_strides(name: str, part: torch.Tensor, layout: str) -> None:
    checks.check_bulk(name, part)
    if layout == "PA_NZ" and part.numel() and not part[0].is_contiguous():
        raise ValueError(
            f"{name} has strides {list(part.stride())}; a PA_NZ page must be contiguous"
        )


def _checked_scale(
    name: str, scale: OptionalScale, part: torch.Tensor, may_be_per_token: bool
) -> torch.Tensor | None:
    """Returns a part's scale as an fp32 tensor: [], [channels] or [pages, page, groups]."""
    if scale is None:
        return None
    if part.dtype not in _CODES:
        raise ValueError(
            f"{name} was given for a {part.dtype} cache; "
            "only 8-bit values have scales, so it must be None"
        )
    if isinstance(scale, int | float):
        return torch.full((), scale, dtype=torch.float32, device=part.device)
    check_tensor(name, scale, (torch.float32,), (...,))
    if scale.numel() == 1:
        return scale.view(())
    pages, page_size, channels = part.shape
    if may_be_per_token and scale.ndim == 3:
        groups = channels // formats.SCALE_GROUP
        check_tensor(name, scale, (torch.float32,), (pages, page_size, groups))
        checks.check_bulk(name, scale)
    else:
        check_tensor(name, scale, (torch.float32,), (channels,))
    return scale
