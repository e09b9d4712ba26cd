"""Bad arguments raise an error that names them, before anything is launched or written."""

import contextlib

import pytest
import torch

import cute_kernels as ck
import ptxcheck
from tests.helpers.accuracy import Random
from tests.helpers.spoilers import cache, every_other, meta, padded, shifted, zeros

RANDOM = Random()


def to_fp32(weights):
    return type(weights)(**{k: v.float() if torch.is_tensor(v) else v for k, v in vars(weights).items()})


def good_call(operator):
    pool = ck.MlaCache.allocate(2, 16, "fp8_ds_mla")
    if operator is ck.mla_prolog:
        w, table = ck.MlaPrologWeights.pack(*RANDOM.prolog_weights(64, 32, 2)), RANDOM.normal(3, 64)
        return {"x": RANDOM.normal(3, 64), "w": w, "cos": table, "sin": table, "slots": torch.arange(3), "cache": pool}
    return {"out": zeros(3, 2, 512), "w": ck.MlaOutputWeights.pack(zeros(2, 512, 128), zeros(256, 64))}


ON_ANY_DEVICE = [
    (ck.mla_prolog, "x", torch.Tensor.half, TypeError, "x has dtype torch.float16; it must be torch.bfloat16"),
    (ck.mla_prolog, "x", lambda x: x[:, :32], ValueError, r"x has shape \[3, 32\]; it must be \[..., 64\]"),
    (ck.mla_prolog, "x", every_other, ValueError, "x has strides .* last stride must be 1"),
    (ck.mla_prolog, "x", padded, ValueError, "x has strides .* multiples of 8"),
    (ck.mla_prolog, "x", shifted, ValueError, "x starts 2 bytes past"),
    (ck.mla_prolog, "x", torch.Tensor.tolist, TypeError, "x is a list"),
    (ck.mla_prolog, "w", lambda w: w.down, TypeError, "w is a Tensor; it must be a MlaPrologWeights"),
    (ck.mla_prolog, "w", meta, ValueError, "w is on meta and x is on cpu"),
    (ck.mla_prolog, "cos", lambda cos: cos[:, :16], ValueError, "cos has shape"),
    (ck.mla_prolog, "sin", lambda sin: sin[:2], ValueError, r"sin has shape \[2, 64\]; it must broadcast to \[3, 64\]"),
    (ck.mla_prolog, "slots", torch.Tensor.float, TypeError, "slots has dtype"),
    (ck.mla_prolog, "slots", lambda slots: slots[:2], ValueError, "slots has shape"),
    (ck.mla_prolog, "slots", meta, ValueError, "slots is on meta"),
    (ck.mla_prolog, "cache", cache("auto", dtype=torch.float16), TypeError, "cache.latent has dtype"),
    (
        ck.mla_prolog,
        "cache",
        lambda _: ck.MlaCache.wrap(zeros(1, 16, 576).expand(2, -1, -1), "auto"),
        ValueError,
        "broadcast",
    ),
    (ck.mla_prolog, "dequant_scale_x", lambda _: torch.ones(3, 1), ValueError, "dequant_scale_x was given"),
    (ck.mla_output, "out", lambda out: out[:, :1], ValueError, r"must be \[..., 2, 512\]"),
    (ck.mla_output, "out", torch.Tensor.float, TypeError, "out has dtype"),
    (ck.mla_output, "out", shifted, ValueError, "out starts"),
    (ck.mla_output, "w", meta, ValueError, "w is on meta"),
]
FOR_THE_KERNELS = [
    (
        ck.mla_prolog,
        "w",
        lambda _: ck.MlaPrologWeights.pack(*RANDOM.prolog_weights(64, 36, 2)),
        ValueError,
        "rank size of 36",
    ),
    (
        ck.mla_output,
        "out",
        lambda _: zeros(3, 3, 3, 2, 512)[:2, :2, :2],
        ValueError,
        "out has shape .* merge into at most two",
    ),
]


@pytest.mark.parametrize(
    "on_kernels, operator, name, spoil, error, message",
    [(False, *case) for case in ON_ANY_DEVICE] + [(True, *case) for case in ON_ANY_DEVICE + FOR_THE_KERNELS],
)
def test_bad_argument(on_kernels, operator, name, spoil, error, message):
    good = good_call(operator)
    arguments = good | {name: spoil(good.get(name))}
    with ptxcheck.checking() if on_kernels else contextlib.nullcontext() as report, pytest.raises(error, match=message):
        operator(**arguments)
    assert not (report and report.launches)
    assert "cache" not in good or not good["cache"].rope.any()


def test_fp32_is_for_the_reference_alone():
    w = to_fp32(good_call(ck.mla_output)["w"])
    assert ck.mla_output(torch.ones(2, 512), w).dtype == torch.float32
    with ptxcheck.checking(), pytest.raises(TypeError, match="the kernels need"):
        ck.mla_output(torch.ones(2, 512), w)


def test_parameters_made_in_inference_mode_can_be_packed_outside_it():
    with torch.inference_mode():
        parameters = [torch.nn.Parameter(weight.clone()) for weight in WEIGHTS]
    assert torch.equal(ck.MlaPrologWeights.pack(*parameters).down, ck.MlaPrologWeights.pack(*WEIGHTS).down)


@pytest.mark.parametrize("head", [1, 2])
def test_pool_may_have_its_head_dimension_on_either_side_of_the_rows(head):
    assert ck.MlaCache.wrap(BYTES.unsqueeze(head), "fp8_ds_mla").latent.shape == (2, 16, 512)


def test_per_channel_int8_cache_can_be_allocated():
    pool = ck.MlaCache.allocate(2, 16, "int8", scale=torch.ones(512), rope_scale=0.5)
    assert pool.scale.shape == (512,) and pool.rope_scale == 0.5


def test_other_devices_never_fall_back_to_the_reference():
    arguments = good_call(ck.mla_output)
    with pytest.raises(ValueError, match="must be on a CUDA device or on the CPU"):
        ck.mla_output(meta(arguments["out"]), meta(arguments["w"]))


BYTES = zeros(2, 16, 656, dtype=torch.uint8)
WEIGHTS = RANDOM.prolog_weights(64, 32, 2)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: ck.MlaCache.wrap(BYTES, "fp4"), ValueError, "format is 'fp4'"),
        (
            lambda: ck.MlaCache.wrap(BYTES, "fp8"),
            ValueError,
            r"pool has shape .* must be \[pages, page, 576 or 512 or 320\]",
        ),
        (lambda: ck.MlaCache.wrap(BYTES, "auto"), TypeError, "pool has dtype"),
        (lambda: ck.MlaCache.wrap(BYTES, "fp8_ds_mla", 2.0), ValueError, "hold their own scales"),
        (lambda: ck.MlaCache.wrap(BYTES, "fp8_ds_mla", scale_rule="ceil"), ValueError, "scale_rule is 'ceil'"),
        (lambda: ck.MlaCache.wrap(shifted(BYTES), "fp8_ds_mla"), ValueError, "pool starts 1 bytes past"),
        (lambda: ck.MlaCache.wrap(padded(BYTES), "fp8_ds_mla"), ValueError, "pool has strides"),
        (lambda: ck.MlaCache(zeros(2, 16, 512), zeros(3, 16, 64)), ValueError, "rope has shape"),
        (lambda: ck.MlaCache(zeros(2, 16, 512), meta(zeros(2, 16, 64))), ValueError, "rope is on meta"),
        (lambda: ck.MlaCache(zeros(2, 16, 512), zeros(2, 16, 64), 0.5), ValueError, "only 8-bit values have scales"),
        (lambda: ck.MlaCache(BYTES[..., :512], zeros(2, 16, 64), torch.ones(2, 16, 3)), ValueError, "scale has shape"),
        (lambda: ck.MlaCache(BYTES[..., :512], BYTES[..., :64], torch.ones(512)), ValueError, "give rope_scale"),
        (lambda: ck.MlaCache.allocate(2, 16, "fp8_ds_mla", layout="PA_NZ"), ValueError, "layout is 'PA_NZ'"),
        (lambda: ck.MlaCache.allocate(-2, 16, "auto"), ValueError, "pages is -2"),
        (lambda: ck.MlaCache.allocate(2, 16, "auto", dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: ck.MlaPrologWeights.pack(WEIGHTS[0].T, *WEIGHTS[1:]), ValueError, "w_uq_qr has shape"),
        (lambda: ck.MlaPrologWeights.pack(WEIGHTS[0].char(), *WEIGHTS[1:]), TypeError, "w_dq has dtype torch.int8"),
        (lambda: ck.MlaPrologWeights.pack(*WEIGHTS[:5], meta(WEIGHTS[5])), ValueError, "gamma_ckv is on meta"),
        (lambda: ck.MlaOutputWeights.pack(zeros(2, 512, 128), zeros(64, 256)), ValueError, "w_o has shape"),
        (lambda: ck.MlaOutputWeights.pack(zeros(0, 512, 128), zeros(0, 64)), ValueError, "no size may be zero"),
    ],
)
def test_bad_cache_or_weights(build, error, message):
    with pytest.raises(error, match=message):
        build()
