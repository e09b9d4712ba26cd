"""What every operator asks of its tensors' memory: that there is some, and that what it writes is apart."""

import contextlib
import dataclasses
import itertools
import random

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import cute_kernels as ck
import ptxcheck
from cute_kernels.bench.calls import Batch
from cute_kernels.bench.inputs import Inputs
from cute_kernels.bench.layers import GqaLayer, Indexer, MlaLayer
from cute_kernels.runtime import memory
from cute_kernels.runtime.keys import tensors_in
from cute_kernels.runtime.signature import to_numbers
from tests.helpers.accuracy import same_bits

MLA = MlaLayer(128, 128, 2, topk=8, index_heads=2, page_size=16)
GQA = GqaLayer(2, 1, hidden=128, weights="int8", kv_scales="token")
RECIPES = {recipe.__name__: recipe for recipe in (*MLA.recipes(), MLA.selected_attention, *GQA.recipes())}
KV_WRITES = ("k_cache", "v_cache", "k_scale_out", "v_scale_out")
WRITES = {
    **dict.fromkeys(("mla_decode", "sparse_mla", "selected_attention", "attention", "merge_states"), ("out",)),
    **dict.fromkeys(("mla_prolog", "append_mla"), ("cache",)),
    **dict.fromkeys(("append_kv", "glm_qkv"), KV_WRITES),
    "attention_pre_quant": ("query", "key", "value", "residual_res"),
}
PATHS = pytest.mark.parametrize("path", [contextlib.nullcontext, ptxcheck.checking], ids=["reference", "kernels"])


def make(name):
    call = RECIPES[name](Inputs("cpu"), Batch(3, keys=16))
    return call.with_arguments(out=torch.zeros_like(tensors_in(call())[0])) if WRITES.get(name) == ("out",) else call


def plain_tensors(call):
    return {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}


def bytes_of(view):
    places = torch.arange(view.untyped_storage().nbytes()).view(-1, view.itemsize)
    index = torch.arange(len(places)).as_strided(view.shape, view.stride(), view.storage_offset())
    return set(places[index].flatten().tolist())


def test_overlap_is_found_exactly():
    choose = random.Random(0)
    buffer = torch.empty(2048, dtype=torch.uint8)

    def view():
        rank = choose.randint(0, 3)
        shape = [choose.randint(0 if choose.random() < 0.05 else 1, 4) for _ in range(rank)]
        strides = [choose.choice([0, 1, 2, 3, 4, 8, 12, 16, 25]) for _ in range(rank)]
        dtype = choose.choice([torch.uint8, torch.int16, torch.int32])
        return buffer.view(dtype).as_strided(shape, strides, choose.randint(0, 12))

    pairs = [(view(), view()) for _ in range(1000)]
    expected = [bool(bytes_of(a) & bytes_of(b)) for a, b in pairs]
    assert [memory.may_overlap(a, b) for a, b in pairs] == expected and 100 < sum(expected) < 900


@pytest.mark.parametrize(
    "cut",
    [
        lambda pool: (pool[:, 0], pool[:, 1]),
        lambda pool: (pool[:, 0].transpose(1, 2), pool[:, 1]),
        lambda pool: (pool[..., :8], pool[..., 8:].view(torch.float32)[..., :1]),
        lambda pool: (pool[:, :, :, 0], pool.flatten(0, 2)[:, 1]),
        lambda pool: (pool[::2, :, :, 0], pool[::3, :, :, 1]),
    ],
)
def test_interleaved_parts_of_a_large_pool_are_apart(cut):
    assert not memory.may_overlap(*cut(torch.empty(2**15, 2, 4, 2, 16, dtype=torch.uint8)))


@PATHS
@pytest.mark.parametrize("name", WRITES)
def test_nothing_that_an_operator_writes_may_overlap_another_argument(name, path, launches):
    """Each other tensor in turn starts 16 bytes into a written one, after a good call has left its plan."""
    call = make(name)
    given = plain_tensors(call) | ({"cache": call.arguments["cache"].pool} if WRITES[name] == ("cache",) else {})
    buffer = torch.zeros(2**18, dtype=torch.uint8)

    def placed(tensor, start):
        return buffer[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    with path():
        call()
        launches.clear()
        for written, other in itertools.product(WRITES[name], given):
            if other != written:
                moved = {written: placed(given[written], 0), other: placed(given[other], 16)}
                if written == "cache":
                    moved["cache"] = ck.MlaCache.wrap(moved["cache"], "fp8_ds_mla")
                with pytest.raises(ValueError, match=f"{written}.* may overlap {other}|{other} may overlap {written}"):
                    call.with_arguments(**moved)()
    assert not launches and not buffer.any()


def test_the_parts_of_a_written_cache_may_not_overlap_each_other():
    pool = torch.zeros(3, 16, 512, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"cache\.rope may overlap cache\.latent"):
        make("append_mla").with_arguments(cache=ck.MlaCache(pool, pool[..., 448:]))()


def test_the_dispatcher_refuses_an_overlap_too():
    arguments = make("append_kv").arguments
    with pytest.raises(ValueError, match="v_scale_out may overlap k_scale_out"):
        torch.ops.cute_kernels.append_kv(**arguments | {"v_scale_out": arguments["k_scale_out"]})


@pytest.mark.parametrize("name", RECIPES)
def test_a_collectives_result_gives_the_same_bits_and_launches_on_its_memory(name, launches):
    def wrapped(call):
        return call.with_arguments(**{key: AsyncCollectiveTensor(x) for key, x in plain_tensors(call).items()})

    def outcome(call, result):
        results = [getattr(each, "elem", each) for each in (result if isinstance(result, tuple) else [result])]
        return [each for each in (*results, *call.written()) if each is not None]

    first, second = make(name), make(name)
    pairs = list(zip(outcome(first, first()), outcome(second, wrapped(second)()), strict=True))
    assert pairs and all(same_bits(*pair) for pair in pairs)
    with ptxcheck.checking():
        for call in (first, wrapped(first), wrapped(first)):
            launches.clear()
            call()
            assert launches and all(x.data_ptr() for _, given in launches for x in to_numbers(given)[1].values())


def test_a_subclass_with_memory_of_its_own_is_replayed(launches):
    call = make("merge_states")
    with ptxcheck.checking() as session:
        call.with_arguments(out_a=torch.nn.Parameter(call.arguments["out_a"]))()
    assert session.plans


@PATHS
def test_a_tensor_whose_storage_was_freed_is_refused(path, launches):
    call = make("merge_states")
    with path():
        call()
        call.arguments["out_b"].untyped_storage().resize_(0)
        with pytest.raises(ValueError) as refusal:
            call()
    call.arguments.clear()  # a report would read it
    assert "out_b is a Tensor with no memory" in str(refusal.value)


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "append_mla"])
def test_2_to_the_31_heads_are_refused_before_anything_is_planned(name):
    layers = (dataclasses.replace(MLA, heads=2**31), dataclasses.replace(GQA, heads=2**31, kv_heads=2**31))
    layers += (Indexer(128, 128, heads=2**31),)
    recipe = next(getattr(layer, name) for layer in layers if hasattr(layer, name))
    with pytest.raises(ValueError, match="a size must be at most 2147483647"):
        recipe(Inputs("meta"), Batch(1, keys=16))()
