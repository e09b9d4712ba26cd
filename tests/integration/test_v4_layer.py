"""`V4Attention` is transformers' `DeepseekV4Attention`, however a request is cut into steps. These run the reference.

transformers scores unquantised index keys, so near a tie it may choose another key. The choice and the attention are
therefore held to it apart: the first by its scores, and the second on the layer's own choice.
"""

import copy
import dataclasses
import datetime
import itertools
import json

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import cute_kernels as ck
from cute_kernels.nn import V4Attention
from cute_kernels.nn.v4.rows import Rotation
from tests.helpers.accuracy import BOUND, Random, assert_rows_within, row_errors, same_bits
from tests.helpers.v4_models import HIDDEN, V4Model, assert_best_were_chosen, serve, spoil

RATIOS = (0, 4, 128)
EXACT = 2e-5  # both sides in fp32
# A chunked prompt that passes the window and two groups of 128, beside a request that idles, then decoding and drafts.
SCHEDULE = [(150, 3), (104, 0), (1, 124), (1, 1), (1, 1), (3, 3)]
SMALL = {"sliding_window": 8, "compress_rate_hca": 16}


def requests_for(schedule, dtype=torch.float32):
    lengths = map(sum, zip(*schedule, strict=True))
    return [Random(seed).normal(length, HIDDEN).to(dtype) for seed, length in enumerate(lengths)]


def served(model, schedule=SCHEDULE, format="auto", dtype=torch.float32, layer=None, **options):
    """Each request's input, output and choice of keys."""
    layer = (layer or model.layer(dtype=dtype)).allocate_cache(6, 128, format, requests=2, **options)
    spoil(layer.cache)
    requests = requests_for(schedule, dtype)
    return list(zip(requests, *serve(layer, requests, schedule), strict=True))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("ratio", RATIOS)
def test_prompts_chunks_and_decode_steps(ratio, drafts):
    model = V4Model(ratio)
    for request, (x, y, chosen) in enumerate(served(model, drafts=drafts)):
        steps = [counts[request] for counts in SCHEDULE if counts[request]]
        assert_rows_within(y, model(x, chosen, steps), EXACT)
        if ratio == 4:
            assert_best_were_chosen(model, chosen, ratio, BOUND[torch.float8_e4m3fn])


def test_a_table_that_holds_at_most_topk_keys_needs_no_choice_but_its_keys_are_kept():
    model, (x,) = V4Model(4, index_topk=16), requests_for([(70,)])
    whole, stepped = (model.layer().allocate_cache(2, 64, "auto", requests=1) for _ in range(2))
    short = stepped(x[None, :60], stepped.plan(ints([1]), ints(60), tokens=60))
    assert_rows_within(short[0], model(x[:60]), EXACT)
    y = stepped(x[None, 60:], stepped.plan(ints([1, 0]), ints(70), tokens=10))
    assert_rows_within(y, whole(x[None], whole.plan(ints([1, 0]), ints(70), tokens=70))[:, 60:], EXACT)


@pytest.mark.parametrize("ratio", RATIOS)
def test_bf16_is_closer_to_fp32_than_transformers_bf16_is(ratio):
    model = V4Model(ratio, **SMALL)
    ((x, y, chosen),) = served(model, [(60,), (1,)], dtype=torch.bfloat16)
    exact = model(x, chosen)
    model.model.bfloat16()
    ours, theirs = row_errors(y, exact), row_errors(model(x, chosen), exact)
    assert ours.max() < theirs.max() and ours.mean() < min(theirs.mean(), BOUND[torch.bfloat16])


@pytest.mark.parametrize("formats", [("fp8_ds_v4",) * 2, ("mxfp8_ds_v41", "nvfp4_ds_v41"), ("fp8",) * 2], ids=str)
def test_a_quantised_cache_only_rounds_the_keys(formats):
    model = V4Model(4, **SMALL)
    for x, y, chosen in served(model, [(30, 3), (9, 20), (1, 1)], formats[0], compressed_format=formats[1]):
        assert_rows_within(y, model(x, chosen, formats=formats), BOUND[torch.bfloat16])


@pytest.mark.parametrize("format", ["fp8", "fp8_ue8m0", "mxfp4"])
def test_index_keys_are_stored_as_the_index_cache_writes_them(format):
    model = V4Model(4, **SMALL)
    layer = model.layer().allocate_cache(2, 64, "auto", requests=1, index_format=format)
    (x,), keys = requests_for([(23,)]), []
    model.attention.compressor.indexer.scorer.register_forward_hook(lambda _, given, __: keys.append(given[1][0]))
    model(x)
    for start, end in itertools.pairwise((0, 2, 3, 22, 23)):  # only the third step completes any group
        layer(x[None, start:end], layer.plan(ints([1]), ints(end), tokens=end - start))
    expected = ck.IndexCache.allocate(2, 16, format)
    expected.write(torch.arange(16, 21), keys[0][:5])
    assert torch.equal(layer.cache.index_keys.pool, expected.pool)


def with_tensor(name, change):
    def build(model):
        tensors = model.attention.state_dict()
        return V4Attention(model.config, tensors | {name: change(tensors[name])}, 0, dtype=torch.float32)

    return build


def with_field(**fields):
    return lambda model: V4Attention(model.config | fields, model.attention.state_dict(), 0, dtype=torch.float32)


@pytest.mark.parametrize(
    ("ratio", "wrong"),
    [
        pytest.param(4, with_field(rope_scaling=None), id="no YaRN"),
        pytest.param(128, with_field(compress_rope_theta=10_000), id="the window's base"),
        pytest.param(0, with_field(rope_theta=160_000), id="the compressed keys' base"),
        pytest.param(0, with_field(sliding_window=9), id="a longer window"),
        pytest.param(0, with_tensor("sinks", lambda sinks: sinks.roll(1)), id="another head's sink"),
        pytest.param(128, with_tensor("compressor.position_bias", lambda bias: bias.roll(1, 0)), id="a shifted bias"),
    ],
)
def test_a_wrong_layer_misses_by_a_wide_margin(ratio, wrong):
    model = V4Model(ratio, **SMALL)
    ((x, y, chosen),) = served(model, [(100,)], layer=wrong(model))
    assert row_errors(y, model(x, chosen)).max() > 10 * BOUND[torch.bfloat16]


def test_so_does_one_that_leaves_its_output_turned(monkeypatch):
    monkeypatch.setattr(Rotation, "inverse", lambda self: Rotation(torch.ones_like(self.cos), self.sin * 0))
    model = V4Model(0, **SMALL)
    ((x, y, _),) = served(model, [(100,)])
    assert row_errors(y, model(x)).max() > 10 * BOUND[torch.bfloat16]


def test_so_does_a_wrong_selection():
    model = V4Model(4, **SMALL)
    wrong = with_tensor("compressor.indexer.q_b_proj.weight", torch.neg)
    ((x, y, chosen),) = served(model, [(100,)], layer=wrong(model))
    assert row_errors(y, model(x)).median() > 10 * BOUND[torch.bfloat16]
    with pytest.raises(AssertionError):
        assert_best_were_chosen(model, chosen, 4, 10 * BOUND[torch.float8_e4m3fn])


def test_one_step_serves_layers_of_every_kind():
    models, (x,) = [V4Model(ratio, **SMALL, index_topk=16) for ratio in (0, 4, 128, 4)], requests_for([(41,)])
    layers = [model.layer().allocate_cache(1, 64, "auto", requests=1) for model in models]
    steps = [layers[0].plan(ints([0]), ints(end), tokens=tokens) for end, tokens in ((40, 40), (41, 1))]
    for model, layer in zip(models, layers, strict=True):
        y = torch.cat([layer(part, step) for part, step in zip(x[None].split(40, 1), steps, strict=True)], 1)
        assert_rows_within(y[0], model(x), EXACT)


@pytest.mark.parametrize("ratio", RATIOS)
def test_rejected_drafts_leave_no_trace(ratio):
    """The window's ring is then exactly as long as it must be."""
    model = V4Model(ratio, **SMALL | {"sliding_window": 13}, index_topk=16)
    (x,), layer = requests_for([(40,)]), model.layer().allocate_cache(1, 64, "auto", requests=1, drafts=3)
    outputs = [layer(x[None, :27], layer.plan(ints([0]), ints(27), tokens=27))[0]]
    for position in range(27, 40):
        with_drafts = torch.cat((x[position, None], Random(position, x.dtype).normal(3, HIDDEN)))
        outputs.append(layer(with_drafts[None], layer.plan(ints([0]), ints(position + 4), tokens=4))[0, :1])
    assert_rows_within(torch.cat(outputs), model(x), EXACT)


@pytest.mark.parametrize("ratio", RATIOS)
def test_padding_gives_zeros_and_changes_nothing(ratio):
    """A mask with holes, a graph's unused rows and requests, and a request with no ring. Their tokens hold NaN."""
    model = V4Model(ratio, **SMALL, index_topk=16)
    (x,), layer = requests_for([(36,)]), model.layer().allocate_cache(2, 64, "auto", requests=2)
    table, nan = torch.tensor([[1], [0]]), torch.full((4, HIDDEN), torch.nan)
    mask = torch.tensor([[0, 0] + [1] * 20 + [0] + [1] * 10, [0] * 33])
    padded = torch.full((2, 33, HIDDEN), torch.nan).masked_scatter(mask[..., None] > 0, x[:30])
    first = layer(padded, layer.plan(table, attention_mask=mask, tokens=33))
    second = layer(torch.cat((x[30:34], nan)), layer.plan(table, ints(34, 0), tokens=8, cu_seqlens_q=ints(0, 4, -1)))
    third = layer(torch.stack((x[34:], nan[:2])), layer.plan(table, ints(36, 36), tokens=2, rings=ints(0, -1)))
    assert layer(x[:0], layer.plan(table, ints(36, 0), tokens=0, cu_seqlens_q=ints(0, 0, 0))).shape == (0, HIDDEN)

    assert_rows_within(torch.cat((first[mask > 0], second[:4], third[0])), model(x), EXACT)
    assert not torch.cat((first[mask == 0], second[4:], third[1])).any()
    cache = layer.cache
    assert not cache.window.pool[1].any()
    assert not ratio or not (cache.compressed.pool[0].any() or cache.projected[1].any())


def test_a_compiled_step_gives_the_eager_result():
    model, (x,) = V4Model(4, **SMALL), requests_for([(24,)])
    eager, compiled = (model.layer().allocate_cache(1, 64, requests=1) for _ in range(2))

    def run(layer, tokens, table, lengths):
        return layer(tokens, layer.plan(table, lengths, tokens=tokens.shape[1]))

    traced = torch.compile(run, fullgraph=True, backend="eager")
    for tokens, length in ((x[None, :23], 23), (x[None, 23:], 24)):
        arguments = (tokens, ints([0]), ints(length))
        assert same_bits(traced(compiled, *arguments), run(eager, *arguments))


@pytest.mark.parametrize("ratio", RATIOS)
def test_a_checkpoint_with_deepseeks_names_and_fp8_blocks(tmp_path, ratio):
    """transformers saves under the published names. The scales are ue8m0, and differ between neighbours."""
    model = V4Model(ratio, **SMALL, index_topk=16)
    model.model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.split(".")[-2:-1] in (["wq_a"], ["wq_b"], ["wo_a"], ["wo_b"])]:
        weight = tensors[name]
        blocks = (len(weight) // 128, weight.shape[1] // 128)
        scale = 2.0 ** (torch.arange(blocks[0] * blocks[1]).view(blocks) % 3 - 8)
        spread = torch.kron(scale, torch.ones(128, 128))
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[name.replace(".weight", ".scale")] = scale.to(torch.float8_e8m0fnu)
        (own,) = (each for each in model.attention.parameters() if torch.equal(each, weight))
        own.copy_(tensors[name].float() * spread)
    assert sum(name.endswith(".scale") and ".attn." in name for name in tensors) == 4 + (ratio == 4)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(model.config))

    ((x, y, chosen),) = served(model, [(40,)], layer=V4Attention.from_checkpoint(tmp_path, 0, dtype=torch.float32))
    assert_rows_within(y, model(x, chosen), EXACT)


def test_a_layer_from_transformers_owns_its_weights_and_can_be_copied_and_moved():
    model = V4Model(4, **SMALL)
    layer = V4Attention.from_huggingface(model.attention)
    for weight in model.attention.parameters():
        weight.zero_()
    ((x, y, chosen),) = served(model, [(20,)], layer=copy.deepcopy(layer))
    assert_rows_within(y, V4Model(4, **SMALL)(x, chosen), EXACT)
    assert layer.to("meta").weights.indexer.compressor.bias.is_meta
    with pytest.raises(TypeError, match="build the layer with dtype="):
        layer.half()


def run_rank(rank, folder, config, tensors):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=5))
    with pytest.raises(ValueError, match="must divide the 1 groups"):
        V4Attention(config | {"o_groups": 1}, tensors, 0, head_group=dist.group.WORLD)
    layer = V4Attention(config, tensors, 0, dtype=torch.float32, head_group=dist.group.WORLD)
    torch.save(served(None, [(30,), (1,)], layer=layer), folder / f"{rank}.pt")


def test_ranks_that_share_the_groups_give_the_whole_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = V4Model(4, **SMALL)
    arguments = (tmp_path, model.config, model.attention.state_dict())
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=2, start_method="fork")
    for rank in range(2):
        ((x, y, chosen),) = torch.load(tmp_path / f"{rank}.pt")
        assert_rows_within(y, model(x, chosen), EXACT)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "deepseek_v41"}, {}, "DeepSeek-V4.1's"),
        ({"model_type": "deepseek_v3"}, {}, "model_type is 'deepseek_v3'; it must be 'deepseek_v4'"),
        ({"compress_ratios": [0]}, {}, "compressor.gate_proj.weight is no part of this layer"),
        ({"compress_ratios": [128]}, {}, "compressor.kv_proj.weight has shape [1024, 128]; it must be [512, 128]"),
        ({}, {"sinks": None}, "sinks is missing"),
        ({}, {"o_b_proj.bias": torch.zeros(HIDDEN)}, "o_b_proj has bias"),
        ({}, {"kv_proj.weight": torch.zeros(512, HIDDEN).to(torch.float8_e4m3fn)}, "has no scale"),
    ],
)
def test_a_faulty_config_or_checkpoint_is_refused_by_name(config, tensors, message):
    model = V4Model(4)
    tensors = {name: each for name, each in (model.attention.state_dict() | tensors).items() if each is not None}
    with pytest.raises(ValueError) as refusal:
        V4Attention(model.config | config, tensors, 0)
    assert message in str(refusal.value)


def test_a_faulty_cache_or_step_is_refused_with_nothing_written():
    layer, x = V4Model(4, **SMALL).layer(), torch.ones(1, 4, HIDDEN)
    for options, message in (({"page_size": 32}, "a multiple of 64"), ({"format": "fp8_ds_mla"}, "widths is")):
        with pytest.raises(ValueError, match=message):
            layer.allocate_cache(1, requests=1, **options)
    with pytest.raises(ValueError, match="whose range does not hold"):
        V4Model(4, **SMALL).layer(dtype=torch.float16).allocate_cache(1, requests=1)
    other = layer.allocate_cache(1, 128, requests=1).plan(ints([0]), ints(4), tokens=4)
    good = layer.allocate_cache(1, 64, requests=1).cache
    step = layer.plan(ints([0]), ints(4), tokens=4)
    with pytest.raises(ValueError, match="has rings for 1"):
        layer.plan(ints([0], [0]), ints(4, 4), tokens=4)
    with pytest.raises(ValueError, match="step is for pages of 128 tokens"):
        layer(x, other)
    for part, message in (
        ({"compressed": ck.MlaCache.allocate(1, 16, "fp8")}, "separate rotary part"),
        ({"compressed": ck.MlaCache.allocate(1, 64, "fp8_ds_v4")}, "needs pages of 16"),
        ({"index_keys": ck.IndexCache.allocate(1, 16, "fp8", hadamard=True)}, "no Hadamard"),
        ({"index_projected": good.index_projected[:, :4]}, "this layer needs 8"),
    ):
        layer.cache = dataclasses.replace(good, **part)
        with pytest.raises(ValueError, match=message):
            layer(x, step)
    assert not good.window.pool.any() and not good.projected.any()
