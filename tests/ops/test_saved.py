"""What `torch.save` wrote with the first release still loads: the same module names, and the same fields."""

import io
import pickle

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, MlaLayer
from cute_kernels.formats import FORMATS

SAVED_NAMES = {
    ck.MlaCache: b"cute_kernels.ops.cache\nMlaCache",
    ck.MlaPrologWeights: b"cute_kernels.ops.mla_prolog\nMlaPrologWeights",
    ck.MlaOutputWeights: b"cute_kernels.ops.mla_output\nMlaOutputWeights",
    ck.GlmQkvWeights: b"cute_kernels.ops.glm\nGlmQkvWeights",
}
MLA = MlaLayer(hidden=256, rank=128, heads=2)


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    with torch.serialization.safe_globals(list(SAVED_NAMES)):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", SAVED_NAMES)
def test_a_class_is_found_under_its_saved_name(kind):
    assert pickle.loads(b"c" + SAVED_NAMES[kind] + b"\n.") is kind


@pytest.mark.parametrize("recipe", [MLA.mla_prolog, MLA.mla_output, GqaLayer(2, 1, hidden=256).glm_qkv])
def test_loaded_weights_give_the_same_results(recipe):
    call = recipe(Inputs("cpu"), Batch(2))
    torch.testing.assert_close(call.with_arguments(w=reloaded(call.arguments["w"]))(), call(), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["auto", "fp8", "fp8_ds_mla", "int8"])
def test_a_cache_is_described_again_from_the_first_releases_fields(format):
    scale = 0.5 if FORMATS[format].dtype and not FORMATS[format].has_scales else None
    cache = ck.MlaCache.allocate(2, 4, format, scale=scale)
    names = ("latent", "rope", "scale", "rope_scale", "layout", "scale_rule", "pool")
    loaded = object.__new__(ck.MlaCache)
    loaded.__setstate__({name: getattr(cache, name) for name in names} | {"has_one_scale": scale is not None})
    assert (loaded.format, loaded.row) == (format, cache.row)


@pytest.mark.parametrize(
    ("format", "options"),
    [*((name, {}) for name in FORMATS), ("fp8", {"scale": 0.5}), ("fp8", {"scale": 0.5, "widths": (512, 0)})],
)
def test_a_loaded_cache_has_its_rows(format, options):
    cache = Inputs("cpu").fill(ck.MlaCache.allocate(2, 4, format, **options))
    loaded = reloaded(cache)
    assert (loaded.format, loaded.row) == (format, cache.row)
    torch.testing.assert_close(loaded.read(torch.arange(8)), cache.read(torch.arange(8)), rtol=0, atol=0)
