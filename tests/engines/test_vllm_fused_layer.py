"""The fused layer in vLLM. A class shares one engine."""

import pytest
import torch

from tests.engines import checkpoints
from tests.engines.vllm_cpu import models
from tests.engines.vllm_cpu.engine import BF16_BOUND, FP8_BOUND, ROUNDS, SHORT_PROMPTS, Engine

FUSED = "cute-kernels runs the whole MLA layer."
LAYERS = 2


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("vllm")) as engine:
        yield engine


def start(engine, checkpoint, *, limits=(), fp8_kernel="cutlass", **options):
    """A request with over 12 new tokens is a long prompt here."""
    return engine.start(
        checkpoint,
        "CUTE_KERNELS_MLA",
        attention_config={"mla_prefill_backend": "CUTE_KERNELS"},
        additional_config={"cute_kernels": {"max_absorbed_tokens": 12, **dict(limits)}, "fp8_kernel": fp8_kernel},
        **options,
    )


def assert_every_layer_fused(rank):
    launches = rank["launches"]
    expected = LAYERS * len(rank["steps"])
    assert launches.count("mla_prolog_down") == launches.count("mla_prolog_up") == expected
    assert launches.count("linear") == 2 * expected
    assert "append_mla" not in launches
    assert not rank["compiled_late"]


class TestBf16UnderInductorAndGraphs:
    @pytest.fixture(scope="class")
    def vllm(self, engine, deepseek):
        return start(engine, deepseek, graphs="FULL_AND_PIECEWISE", compiler="inductor")

    def test_the_compiled_kernels_match_transformers(self, vllm, deepseek):
        run = vllm.generate(*ROUNDS, tokens=3, on="ptxcheck")
        assert run.error(deepseek) < BF16_BOUND
        assert not run.ranks[0]["compiled_late"]

        # The first two steps have a long prompt, and so take vLLM's layer. It writes and reads the same cache.
        assert [step["new_tokens"] for step in run.steps[:2]] == [[5, 27], [1, 10, 13]]
        assert run.launches["append_mla"] == 2 * LAYERS
        assert run.launches["attention_decode"] == 3 * LAYERS  # on two steps' new keys, and on one's earlier keys
        assert run.launches["mla_prolog_down"] == run.launches["mla_prolog_up"] == (len(run.steps) - 2) * LAYERS

        assert run.requests[-1]["cached"] == 32
        assert {step["graph"] for step in run.steps[2:] if step["padding"]} == {"FULL", "PIECEWISE"}

    @pytest.mark.parametrize("fault", ["rope order", "scale", "slot"])
    def test_a_fault_fails_by_a_wide_margin(self, vllm, deepseek, fault):
        assert vllm.generate(*ROUNDS, tokens=3).error(deepseek) < BF16_BOUND
        assert vllm.generate(*ROUNDS, tokens=3, fault=fault).error(deepseek) > 5 * BF16_BOUND

    def test_a_long_prompt_is_logged_once(self, vllm):
        vllm.generate(*ROUNDS, tokens=1)
        fused, long_prompts = vllm.ask("get_log")
        assert fused == FUSED
        assert "leaves long prompts to vLLM's own MLA layer" in long_prompts

    def test_no_request_compiles_or_reads_the_gpus_memory(self, vllm):
        (rank,) = vllm.generate(*ROUNDS, tokens=2, on="compiler").ranks
        assert rank["needed"] and not rank["compiled_late"]
        assert rank["host_readers"] == {"MlaBuilder._build_decode"}  # of vLLM's `query_start_loc_cpu`

    def test_the_weights_are_vllms_own(self, vllm):
        assert {name: owner for name, (_, _, owner) in vllm.ask("fused_weights").items()} == {
            "down": "fused_qkv_a_proj.weight",
            "gamma_cq": "q_a_layernorm.weight",
            "gamma_ckv": "kv_a_layernorm.weight",
            "up": "q_b_proj.weight",
            "absorb": "kv_b_proj.weight",
            "values": "kv_b_proj.weight",
            "output": "o_proj.weight",
        }

    def test_it_follows_a_reload_at_the_same_addresses(self, vllm, deepseek, tmp_path):
        other = checkpoints.tiny_deepseek(tmp_path, seed=1)
        before = vllm.ask("fused_weights")
        for checkpoint in (other, deepseek):
            vllm.ask("reload_weights", weights_path=checkpoint.path)
            assert vllm.generate(*ROUNDS, tokens=2).error(checkpoint) < BF16_BOUND
            assert vllm.ask("fused_weights") == before


class TestFp8BlocksAsDeepGemmRepacksThem:
    @pytest.fixture(scope="class")
    def vllm(self, engine, deepseek_fp8):
        return start(engine, deepseek_fp8, fp8_kernel="deep_gemm", kv_cache_dtype="fp8_ds_mla")

    def test_the_compiled_kernels_match_transformers(self, vllm, deepseek_fp8):
        run = vllm.generate(SHORT_PROMPTS, tokens=3, on="ptxcheck")
        assert run.error(models.requantised(deepseek_fp8)) < FP8_BOUND
        assert_every_layer_fused(run.ranks[0])

    def test_the_weights_and_their_packed_scales_are_vllms_own(self, vllm):
        weights = {name: rest for name, (_, *rest) in vllm.ask("fused_weights").items()}
        for ours, theirs in {"down": "fused_qkv_a_proj", "up": "q_b_proj", "output": "o_proj"}.items():
            assert weights[ours] == [torch.float8_e4m3fn, f"{theirs}.weight"]
            assert weights[f"{ours}_scale"] == [torch.int32, f"{theirs}.weight_scale_inv"]

    def test_it_follows_a_reload_at_the_same_addresses(self, vllm, deepseek_fp8, tmp_path):
        other = checkpoints.tiny_deepseek(tmp_path, fp8_blocks=True, seed=1)
        before = vllm.ask("fused_weights")
        for checkpoint in (other, deepseek_fp8):
            vllm.ask("reload_weights", weights_path=checkpoint.path)
            assert vllm.generate(SHORT_PROMPTS, tokens=3).error(models.requantised(checkpoint)) < FP8_BOUND
            assert vllm.ask("fused_weights") == before


def test_fp8_blocks_with_the_checkpoints_scales_take_no_more_memory_than_vllms_layer(engine, deepseek_fp8):
    unfused_bytes = start(engine, deepseek_fp8, limits={"max_fused_tokens": 0}).ask("weight_bytes")
    vllm = start(engine, deepseek_fp8)
    assert vllm.ask("get_log") == [FUSED]
    assert vllm.ask("weight_bytes") == unfused_bytes
    assert vllm.generate(*ROUNDS, tokens=3).error(deepseek_fp8) < FP8_BOUND


def test_draft_tokens(engine, tmp_path):
    """Drafts are accepted at random, so that the text shows what the drafter's own fused layer computed."""
    checkpoint = models.deepseek_with_drafter(tmp_path)
    drafts = {
        "method": "mtp",
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [1.0, 1.0, 0.0],
    }
    vllm = start(engine, checkpoint, speculative_config=drafts, graphs="FULL_AND_PIECEWISE")
    run = vllm.generate(SHORT_PROMPTS, tokens=7)
    assert run.error(checkpoint) < BF16_BOUND
    assert run.steps[1:] == [{"new_tokens": [4, 4], "padding": 8, "graph": "FULL"}] * 2
    (rank,) = vllm.generate(*ROUNDS, tokens=4, on="compiler").ranks
    assert rank["needed"] and not rank["compiled_late"]

    unfused = start(engine, checkpoint, speculative_config=drafts, limits={"max_fused_tokens": 0})
    assert unfused.generate(SHORT_PROMPTS, tokens=7).tokens == run.tokens


def test_two_ranks_on_the_compiled_kernels(engine, deepseek):
    vllm = start(engine, deepseek, tensor_parallel_size=2)
    run = vllm.generate(SHORT_PROMPTS, tokens=2, on="ptxcheck")
    assert run.error(deepseek) < BF16_BOUND
    assert len(run.ranks) == 2
    for rank in run.ranks:
        assert_every_layer_fused(rank)
    # A long prompt's result must be summed once, too.
    assert vllm.generate(*ROUNDS, tokens=2).error(deepseek) < BF16_BOUND


def test_a_step_of_many_tokens_takes_vllms_layer(engine, deepseek):
    vllm = start(engine, deepseek, limits={"max_fused_tokens": 4})
    assert vllm.generate(SHORT_PROMPTS[:1], tokens=2).error(deepseek) < BF16_BOUND
    assert vllm.ask("get_log") == [FUSED]
    assert vllm.generate(SHORT_PROMPTS, tokens=2).error(deepseek) < BF16_BOUND
    assert "steps with over 4 tokens" in vllm.ask("get_log")[1]


SCALED_QUERIES = {"llama_4_scaling": {"original_max_position_embeddings": 1024, "beta": 0.1}}  # by 1, so far in
# The reason, the changes to the model, and the engine's options.
UNFIT = [
    ("LoRA is enabled", {}, {"enable_lora": True}),
    ("the model has no low-rank query", {"q_lora_rank": None}, {}),
    (
        "fused_qkv_a_proj is quantised for Unknown",
        {"fp8_blocks": True},
        {"fp8_kernel": "unknown", "graphs": "PIECEWISE"},
    ),
    ("w has 96 non-rotary channels a head", {"qk_nope_head_dim": 96}, {}),
    ("the model scales its queries by their positions", SCALED_QUERIES, {}),
    ("the model builds its layer from classes of its own", {}, {"model_impl": "transformers"}),
]


@pytest.mark.parametrize(("reason", "changes", "options"), UNFIT, ids=[row[0] for row in UNFIT])
def test_it_keeps_vllms_layer_and_says_why_once(engine, tmp_path, reason, changes, options):
    checkpoint = checkpoints.tiny_deepseek(tmp_path, **changes)
    vllm = start(engine, checkpoint, **options)
    assert vllm.generate(*ROUNDS, tokens=2).error(checkpoint) < BF16_BOUND
    (line,) = vllm.ask("get_log")
    assert f"vLLM's own MLA layer, because {reason}" in line
    (rank,) = vllm.generate(SHORT_PROMPTS, tokens=1, on="compiler").ranks
    assert {name.partition("-")[0] for name in rank["needed"]} & {"append_mla", "mla_prolog_up"} == {"append_mla"}


def test_an_unknown_setting_is_refused(engine, deepseek):
    with pytest.raises(ValueError, match="it may set max_absorbed_tokens, max_fused_tokens, indexer"):
        start(engine, deepseek, limits={"fuse": 1})
