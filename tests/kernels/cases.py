"""Inputs for the kernel tests, on whichever device runs the kernels, and their checks against fp64."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

import cute_kernels as ck
from cute_kernels import reference
from cute_kernels.bench.inputs import Inputs
from cute_kernels.reference.accuracy import nearest
from cute_kernels.reference.linear import routes
from cute_kernels.runtime.target import find_gpu
from tests.helpers.accuracy import BOUND, QUANTISED_ROW_FACTOR, Random, assert_rows_within, row_errors

GPU = find_gpu()
DEVICE = GPU or torch.device("cpu")
poisoned = Inputs(DEVICE).poisoned
indices = Inputs(DEVICE).integers
FP16, BF16 = torch.float16, torch.bfloat16
WEIGHT_MODES = {
    "int8": (torch.int8, False),
    "e4m3": (torch.float8_e4m3fn, False),
    "blocks": (torch.float8_e4m3fn, True),
}


def also(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def as_cases(workloads):
    return [also(each) if each.full else each for each in workloads]


def quantised_weight(weight, mode, smooth):
    """Returns it with its scales and smoothing. Neighbouring scales differ fourfold, and every third is negative."""
    dtype, blocks = WEIGHT_MODES[mode]
    smooth = Random(1, torch.float32, DEVICE).normal(len(weight), std=0.2).exp() if smooth else None
    codes, scale = ck.quantise_weight(weight, dtype, blocks=blocks, smooth=smooth)
    index = sum(torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in scale.shape), indexing="ij"))
    return codes, scale * 4.0 ** (index % 2 - 0.5) * torch.where(index % 3 == 0, -1, 1), smooth


def as_linear(weight):
    """[..., in, out], stored as `nn.Linear` stores it."""
    return weight.mT.contiguous().mT


def wrapped_prolog(weights, scales):
    """From the arguments of `pack`."""
    w_dq, w_uq_qr, w_uk, w_dkv_kr, *gammas = weights
    scales = dict(scales)
    if "dequant_scale_w_dq" in scales:
        parts = [scales.pop(f"dequant_scale_{name}") for name in ("w_dq", "w_dkv_kr")]
        scales["dequant_scale_w_dq_dkv_kr"] = torch.cat(parts, -1)
    matrices = map(as_linear, (torch.cat((w_dq, w_dkv_kr), 1), w_uq_qr))
    # Where it may, w_uk lies as in kv_b_proj, with as many rows of w_uv after each head's.
    w_uk = w_uk.repeat(1, 2, 1)[:, : w_uk.shape[1]] if w_uq_qr.itemsize > 1 else as_linear(w_uk)
    return ck.MlaPrologWeights.wrap(*matrices, w_uk, *gammas, **scales)


@dataclass
class Prolog:
    x: torch.Tensor
    weights: list
    cos: torch.Tensor
    sin: torch.Tensor
    slots: torch.Tensor
    pools: list
    cache: ck.MlaCache
    scales: dict = dataclasses.field(default_factory=dict)  # keywords of pack
    options: dict = dataclasses.field(default_factory=dict)  # and of the call
    wraps: bool = False

    @classmethod
    def random(
        cls, leading, *, hidden=256, rank=128, heads=2, dtype=BF16, format="fp8_ds_mla", rule="pow2", std=0.05, nope=128
    ):
        random, count = Random(0, dtype, DEVICE), torch.Size(leading).numel()
        pages = count // 16 + 2
        pool = poisoned(pages, 16, 576, dtype=dtype) if format == "auto" else poisoned(pages, 16, 656)
        slots = random.permutation(pages * 16, torch.int64)[:count].view(leading)
        cos, sin = (random.normal(*leading, 64) for _ in range(2))  # unrelated columns, so that all 64 must be read
        cache = ck.MlaCache.wrap(pool, format, scale_rule=rule)
        x, weights = random.normal(*leading, hidden), random.prolog_weights(hidden, rank, heads, std, nope)
        return cls(x, weights, cos, sin, slots, [pool], cache)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def quantised(self, down=None, up=None, smooth=False):
        weights, scales = list(self.weights), {}
        for index, name, mode in ((0, "w_dq", down), (3, "w_dkv_kr", down), (1, "w_uq_qr", up)):
            if mode:
                parts = quantised_weight(weights[index], mode, smooth and index == 1 and mode != "blocks")
                weights[index], scales[f"dequant_scale_{name}"], scales["smooth_scales_cq"] = parts
        return self.replace(weights=weights, scales=scales)

    def packed(self):
        if self.wraps:
            return wrapped_prolog(self.weights, self.scales)
        return ck.MlaPrologWeights.pack(*self.weights, **self.scales)

    def run(self, w=None):
        w = w or self.packed()
        return ck.mla_prolog(self.x, w, self.cos, self.sin, self.slots, self.cache, **self.options)

    def check(self, *results):
        """x gets the reference's own codes, or none, so only the queries need more than the bound for 16 bits."""
        names = ("w_dq", "w_uq_qr", "w_uk", "w_dkv_kr", "gamma_cq", "gamma_ckv")
        ways = routes(dict(zip(names, self.weights, strict=True)), self.scales)
        if "dequant_scale_x" in self.options:
            ways = [way for way in ways if way["dequant_scale_w_dq"] is not None]
        given = {"cos": self.cos, "sin": self.sin, **self.options, "precision": torch.float64}
        *expected, latent, rope = nearest(results, (reference.mla_prolog(self.x, **way, **given) for way in ways))
        through = (self.weights[1].dtype, self.weights[1].dtype, latent.dtype)
        for result, wanted, dtype in zip(results, expected, through, strict=True):
            assert result.dtype == wanted.dtype
            assert_rows_within(result, wanted, max(BOUND[dtype], BOUND[wanted.dtype]))
        kept = (self.slots >= 0) & (self.slots < self.cache.pages * self.cache.page_size)
        self._check_cache(self.slots[kept].long(), latent[kept], rope[kept])

    def _check_cache(self, slots, latent, rope):
        stored = self.cache.read(slots)
        if self.cache.format == "auto":
            assert_rows_within(stored[0], latent, BOUND[latent.dtype])
        else:
            model = ck.MlaCache.allocate(len(slots), 1, "fp8_ds_mla", device=DEVICE, scale_rule=self.cache.scale_rule)
            rows = torch.arange(len(slots), device=DEVICE)
            model.write(rows, latent, rope)
            assert_rows_within(stored[0], latent, QUANTISED_ROW_FACTOR * row_errors(model.read(rows)[0], latent))
        assert_rows_within(stored[1], rope, BOUND[self.cache.rope.dtype])
        for pool in self.pools:
            written = (pool.view(torch.uint8) != 0xFF).flatten(2).any(-1).flatten()
            assert written.nonzero().flatten().tolist() == sorted(slots.tolist())


@dataclass
class Output:
    attention: torch.Tensor
    w_uv: torch.Tensor
    w_o: torch.Tensor
    scales: dict = dataclasses.field(default_factory=dict)
    gate: torch.Tensor | None = None

    @classmethod
    def random(cls, leading, *, heads=2, value=128, hidden=256, dtype=BF16):
        random = Random(0, dtype, DEVICE)
        weights = random.normal(heads, 512, value, std=0.05), random.normal(heads * value, hidden, std=0.05)
        return cls(random.normal(*leading, heads, 512), *weights)

    def quantised(self, mode, smooth=False):
        if mode is None:
            return self
        w_o, scale, smooth = quantised_weight(self.w_o, mode, smooth and mode != "blocks")
        return dataclasses.replace(self, w_o=w_o, scales={"dequant_scale_w_o": scale, "smooth_scales": smooth})

    def gated(self):
        """The gate is a slice among NaN, whose leading dimensions do not merge."""
        *outer, inner, heads, _ = self.attention.shape
        value, dtype = self.w_uv.shape[2], self.attention.dtype
        gate = poisoned(*outer, inner + 1, heads, value + 8, dtype=dtype)[..., 1:, :, 8:]
        return dataclasses.replace(self, gate=gate.copy_(Random(1, dtype, DEVICE).normal(*gate.shape, std=3)))

    def packed(self):
        return ck.MlaOutputWeights.pack(self.w_uv, self.w_o, **self.scales)

    def run(self, w=None):
        return ck.mla_output(self.attention, w or self.packed(), gate=self.gate)

    def expected(self):
        return self._defined(self.w_uv, self.w_o, **self.scales)

    def _defined(self, w_uv, w_o, **scales):
        return reference.mla_output(self.attention, w_uv, w_o, **scales, gate=self.gate, precision=torch.float64)

    def check(self, result):
        assert result.dtype == self.attention.dtype
        ways = routes({"w_uv": self.w_uv, "w_o": self.w_o}, self.scales)
        (expected,) = nearest([result], ([self._defined(**way)] for way in ways))
        assert_rows_within(result, expected, BOUND[self.w_o.dtype])
