"""Each row of docs/support.md says exactly what its operators accept. Calls are rehearsed, and nothing is compiled."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.formats import FORMATS, INDEX_FORMATS
from cute_kernels.ops.mla.cache import LAYOUTS
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.target import ARCHITECTURES, Target

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
BYTES = {"int8": torch.int8, "e4m3": E4M3, "e5m2": torch.float8_e5m2}
TYPES = {"fp16": torch.float16, "bf16": BF16, "fp32": torch.float32, **BYTES}
SIZES = (1, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 136, 192, 256, 320, 1024, 1032, 8192, 8208)


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass
class Calls:
    """A call of each operator. All take the defaults."""

    dtype: torch.dtype = BF16
    weights: torch.dtype | None = None
    blocks: bool = False
    format: str = "fp8_ds_mla"
    layout: str = "PA_BSND"
    rope_dtype: torch.dtype | None = None
    stored: torch.dtype = E4M3
    widths: tuple = (512, 64)
    nvfp4: bool = False
    dims: tuple = (128, 128)
    group: int | None = None
    value_group: int | None = None
    forced: tuple = (None,)
    tokens: int = 2
    heads: int = 1
    hidden: int = 256
    rank: int = 128
    nope: int = 128
    value: int = 128
    rotary: int = 64
    pages: int = 2
    page: int = 16
    table: int = 2
    topk: int = 64
    index_format: str = "fp8"

    def _prolog_arguments(self):
        shapes = {"dq": (self.hidden, self.rank), "uq_qr": (self.rank, self.heads * (self.nope + self.widths[1]))}
        shapes["dkv_kr"] = (self.hidden, sum(self.widths))
        matrices = {name: value for each in shapes.items() for name, value in self._matrix(*each).items()}
        gammas = {"gamma_cq": torch.ones(self.rank), "gamma_ckv": torch.ones(self.widths[0])}
        w_uk = torch.empty(self.heads, self.nope, self.widths[0], dtype=self.dtype)
        w, cos = ck.MlaPrologWeights.pack(w_uk=w_uk, **matrices, **gammas).to("meta"), self._rows(self.widths[1])
        return self._rows(self.hidden), w, cos, cos, empty(self.tokens), self._cache()

    def mla_prolog(self):
        ck.mla_prolog(*self._prolog_arguments())

    def mla_layer(self):
        keys = empty(1, self.table), empty(1), self._output_weights()
        ck.mla_layer(*self._prolog_arguments(), *keys, softmax_scale=1.0, cu_seqlens_q=empty(2))

    def mla_output(self):
        ck.mla_output(self._rows(self.heads, 512), self._output_weights())

    def mla_decode_output(self):
        keys = self._cache(), empty(1, self.table), empty(1)
        ck.mla_decode_output(*self._queries(), *keys, self._output_weights(), softmax_scale=1.0)

    def sparse_mla_output(self):
        keys = self._cache(), empty(1, self.tokens, self.topk)
        ck.sparse_mla_output(*self._queries(), *keys, self._output_weights(), softmax_scale=1.0)

    def append_mla(self):
        rows = (self._rows(width) if width else None for width in self._cache().widths)
        ck.append_mla(*rows, empty(self.tokens), self._cache())

    def mla_decode(self):
        ck.mla_decode(*self._queries(), self._cache(), empty(1, self.table), empty(1), softmax_scale=1.0)

    def sparse_mla(self):
        ck.sparse_mla(*self._queries(), self._cache(), empty(1, self.tokens, self.topk), softmax_scale=1.0)

    def selected_attention(self):
        k, v = (self._rows(self.topk, width)[None] for width in (sum(self.widths), self.widths[0]))
        ck.selected_attention(*self._queries(), k, v, empty(1), softmax_scale=1.0)

    def _index_weights(self):
        w_k, w_w = (torch.empty(self.hidden, width, dtype=self.dtype) for width in (128, self.heads))
        w_q, norm = self._matrix("q", (self.rank, self.heads * 128)), torch.ones(128)
        return ck.IndexWeights.pack(w_k=w_k, w_w=w_w, gamma=norm, beta=norm, **w_q).to("meta")

    def indexed_prolog(self):
        x, w, *places = self._prolog_arguments()
        ck.indexed_prolog(x, w, self._index_weights(), *places, self._keys())

    def index_prolog(self):
        w, cos = self._index_weights(), self._rows(64)
        ck.index_prolog(self._rows(self.hidden), self._rows(self.rank), w, cos, cos, empty(self.tokens), self._keys())

    def select_keys(self):
        q, weights = self._rows(self.heads, 128)[None], empty(1, self.tokens, self.heads, dtype=torch.float32)
        ck.select_keys(q, weights, self._keys(), empty(1, self.table), empty(1), topk=self.topk)

    def score_keys(self):
        q, weights = self._rows(self.heads, 128)[None], empty(1, self.tokens, self.heads, dtype=torch.float32)
        scores = empty(1, self.tokens, 100, dtype=torch.float32)
        ck.score_keys(q, weights, self._keys(), empty(1, self.table), empty(1, self.tokens), scores)

    def attention(self):
        for kernel in self.forced:
            paged = {"block_table": empty(1, self.table), "seq_lens": empty(1), "k_scale": self._scale()}
            paged |= self._block_scales(1)
            if self.value_group:
                paged["v_scale"] = empty(1, 1, 1, self.dims[1] // self.value_group, dtype=torch.float32)
            ck.attention(self._rows(self.heads, self.dims[0])[None], *self._pools(1), **paged, kernel=kernel)

    def append_kv(self):
        k, v = (self._rows(self.heads, dim) for dim in self.dims)
        ck.append_kv(
            k, v, *self._pools(self.heads), empty(self.tokens), k_scale=self._scale(), **self._block_scales(self.heads)
        )

    def merge_states(self):
        ck.merge_states(*[self._rows(self.heads, self.value), empty(self.tokens, self.heads, dtype=torch.float32)] * 2)

    def glm_qkv(self):
        w, cos, (k, v) = ck.GlmQkvWeights(*self._glm(), kv_heads=1), self._rows(self.rotary // 2), self._pools(1)
        ck.glm_qkv(self._rows(self.hidden), None, w, cos, cos, k_cache=k, v_cache=v, slots=empty(self.tokens))

    def attention_pre_quant(self):
        cos, widths = self._rows(1, self.rotary // 2), (self.heads * 128, 128, 128, self.hidden)
        # Meta tensors all start at address 0, so the outputs are kept apart within one.
        x, *outputs = self._rows(self.hidden + sum(widths)).split((self.hidden, *widths), 1)
        ck.attention_pre_quant(x, None, *self._glm(), cos, cos, *outputs)

    def _output_weights(self):
        w_uv = torch.empty(self.heads, 512, self.value, dtype=self.dtype)
        return ck.MlaOutputWeights.pack(w_uv, **self._matrix("o", (self.heads * self.value, self.hidden))).to("meta")

    def _rows(self, *row):
        return empty(self.tokens, *row, dtype=self.dtype)

    def _queries(self):
        return (self._rows(self.heads, width)[None] if width else None for width in self._cache().widths)

    def _matrix(self, name, shape):
        scale = torch.ones([-(-size // 128) for size in shape] if self.blocks else shape[1:]) if self.weights else None
        return {
            f"w_{name}": torch.empty(shape[::-1], dtype=self.weights or self.dtype).T,
            f"dequant_scale_w_{name}": scale,
        }

    def _cache(self):
        widths = None if self.widths == (512, 64) else self.widths  # the format's own
        cache = ck.MlaCache.allocate(
            self.pages, self.page, self.format, device="meta", layout=self.layout, widths=widths
        )
        return cache if self.rope_dtype is None else ck.MlaCache(cache.latent, cache.rope.to(self.rope_dtype))

    def _keys(self):
        return ck.IndexCache.allocate(self.pages, self.page, self.index_format, device="meta")

    def _pools(self, heads):
        if self.nvfp4:
            return (empty(self.pages, self.page, heads, dim // 2, dtype=torch.float4_e2m1fn_x2) for dim in self.dims)
        return (empty(self.pages, self.page, heads, dim, dtype=self.stored) for dim in self.dims)

    def _block_scales(self, heads):
        scales = (empty(self.pages, self.page, heads, dim // 16, dtype=E4M3) for dim in self.dims)
        return dict(zip(("k_block_scale", "v_block_scale"), scales, strict=True)) if self.nvfp4 else {}

    def _scale(self):
        return self.group and empty(1, 1, 1, self.dims[0] // self.group, dtype=torch.float32)

    def _glm(self):
        columns = (self.heads + 2) * 128
        weight = empty(columns, self.hidden, dtype=self.weights or torch.int8).T
        by_channel, by_head = ([empty(size, dtype=self.dtype)] * 4 for size in (self.hidden, 128))
        return *by_channel, weight, empty(columns), empty(columns, dtype=torch.float32), *by_head


def named(field, values, **fixed):
    return {name: [{field: value, **fixed}] for name, value in values.items()}


def sized(*fields, sizes=SIZES, **fixed):
    return {size: [{field: size, **fixed} for field in fields] for size in sizes}


def pairs(field, *values, **fixed):
    return named(field, {f"{first}/{second}": (first, second) for first, second in values}, **fixed)


BOTH = ("decode", "prefill")
WIDTHS = (64, 96, 128, 192, 256, 512)
# For each "What", the values to try, each with the changes to `Calls` that try it.
TRIALS = {
    "Activations": named("dtype", TYPES),
    "Queries": named("dtype", TYPES),
    "Queries on an fp8 cache": named("dtype", TYPES, format="fp8"),
    "Queries on an int8 cache": named("dtype", TYPES, stored=torch.int8),
    "Queries on an e4m3 cache": named("dtype", TYPES),
    "Queries on a cache whose rotary part is fp16": named("dtype", TYPES, rope_dtype=torch.float16),
    "Queries on a cache with ue8m0 scales": named("dtype", TYPES, format="fp8_ds_v4"),
    "Weights, besides the activations' type": named("weights", BYTES | {"fp16": torch.float16}),
    "Weights with block scales": named("weights", BYTES, blocks=True),
    "Cache format": named("format", {name: name for name in (*FORMATS, "nvfp4")}),
    "Index cache format": named("index_format", {name: name for name in (*INDEX_FORMATS, "auto")}),
    "Cache layout": named("layout", {name: name for name in (*LAYOUTS, "HND")}, format="fp8"),
    "Cache, besides the activations' type": named("stored", BYTES | {"fp16": torch.float16}),
    "Latent/rotary width": pairs("widths", (512, 64), (256, 64), (512, 32), (512, 0), (256, 0), format="auto"),
    "Key width, value width, in NVFP4": {
        size: [{"dims": dims, "nvfp4": True} for dims in ((size, 64), (64, size))] for size in WIDTHS
    },
    "Queries on an NVFP4 cache": named("dtype", TYPES, nvfp4=True, forced=BOTH),
    "Key/value width, in NVFP4": pairs(
        "dims", *((key, value) for key in WIDTHS for value in WIDTHS), forced=BOTH, nvfp4=True
    ),
    "Non-rotary query width": sized("nope"),
    "Hidden size": sized("hidden"),
    "Hidden size, query rank": sized("hidden", "rank"),
    "Hidden size, query rank, with 8-bit weights": sized("hidden", "rank", weights=torch.int8),
    "Value width": sized("value"),
    "Value width, with 8-bit weights": sized("value", weights=torch.int8),
    "Rotary width": sized("rotary", sizes=SIZES[2:]),
    "Key width, value width": {
        size: [{"dims": dims, "forced": BOTH} for dims in ((size, 64), (64, size))] for size in SIZES
    },
    "Key/value width, with several scales a head": pairs(
        "dims", *((key, value) for key in WIDTHS for value in WIDTHS), forced=BOTH, group=32, value_group=32
    ),
    "Channels to a scale, if a head has several": {
        group: [{"group": group, "dims": (dim, 128), "forced": BOTH}]
        for dim, groups in ((128, (4, 8, 16, 32, 64)), (192, (12, 24, 48, 96)))
        for group in groups
    },
    "Channels to a scale": {size: [{"group": size, "dims": (4 * size, 128)}] for size in SIZES[2:]},
    "Page size": sized("page"),
    "Slots in the pool": {
        slots: [{"pages": slots // page, "page": page}] for slots, page in ((2**31 - 1, 1), (2**31, 64))
    },
    "Selected keys": sized("topk"),
    "Heads": sized("heads", sizes=(1, 3, 20, 64, 65, 96, 128, 257)),
    "Tokens": sized("tokens", sizes=(0, 1, 33, 70_000)),
}
OPERATORS = [name for name in ck.__all__ if hasattr(torch.ops.cute_kernels, name)]


def table():
    lines = (Path(__file__).parents[2] / "docs" / "support.md").read_text().replace("`", "").splitlines()
    lines = lines[lines.index("## Types and sizes") : lines.index("## Limits")]
    listed = set()
    for operators, what, values in [line[2:-2].split(" | ") for line in lines if line.startswith("| ")][1:]:
        everyone = [name for name in OPERATORS if operators == "All" or (name, what) not in listed]
        for operator in everyone if operators.startswith("All") else operators.split(", "):
            listed.add((operator, what))
            yield pytest.param(operator, what, values, id=f"{operator}: {what}")


def is_listed(value, values):
    rule = (
        r"(any)?(multiples of (?P<step>\d+))?(?P<powers>powers of two)?( from (?P<least>\d+))? ?(up to (?P<most>\S+))?"
    )
    if not (match := re.fullmatch(rule, values)):
        return str(value) in values.split(", ")
    step, least, most = (
        int(match[name].replace(",", "")) if match[name] else None for name in ("step", "least", "most")
    )
    is_on_step = value % (step or 1) == 0 and (not match["powers"] or value.bit_count() == 1)
    return is_on_step and (least or 0) <= value <= (most or value)


def is_accepted(operator, changes, arch):
    prepared = []
    with intercepting(Rehearsal(Target(arch, 148), lambda *kernel: prepared.append(kernel)), "meta"):
        try:
            getattr(Calls(**changes), operator)()
        except (ValueError, TypeError):
            return False
    return bool(prepared) or changes.get("tokens") == 0


@pytest.mark.parametrize(("operator", "what", "values"), list(table()))
def test_a_row_lists_what_is_accepted_and_nothing_else(operator, what, values):
    tried = [(value, changes) for value, trials in TRIALS[what].items() for changes in trials]
    listed = [value for value, _ in tried if is_listed(value, values)]
    accepted = [[is_accepted(operator, changes, arch) for arch in ARCHITECTURES.values()] for _, changes in tried]
    assert [value for (value, _), by_target in zip(tried, accepted, strict=True) if all(by_target)] == listed
    # Of such pairs, the decode kernel takes more than the prefill kernel, which only some have.
    if "several" not in what and what != "Key/value width, in NVFP4":
        assert all(len(set(by_target)) == 1 for by_target in accepted)
    assert len(set(listed)) >= len(values.split(", ")), "a listed value was not tried"
    assert values == "any" or len(listed) < len(tried), "no other value was tried"


def test_every_operator_has_a_row_for_its_types():
    typed = {row.values[0] for row in table() if row.values[1].startswith(("Activations", "Queries"))}
    assert typed == set(OPERATORS) == {name for name in vars(Calls) if hasattr(ck, name) and name[0] != "_"}
