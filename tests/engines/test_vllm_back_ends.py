"""The attention back ends in vLLM, and what installing the plugin changes."""

import functools

import pytest
import torch
import transformers

from tests.engines.vllm_cpu import models
from tests.engines.vllm_cpu.engine import BF16_BOUND, FP8_BOUND, ROUNDS, SHORT_PROMPTS, Engine


@pytest.fixture(scope="module")
def new_process(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("vllm")) as engine:
        yield engine, engine.call("effects_of_loading_plugins")


@pytest.fixture(scope="module")
def engine(new_process):
    return new_process[0]


def assert_requests_neither_compile_nor_wait(vllm):
    (rank,) = vllm.generate(*ROUNDS, tokens=2, on="compiler").ranks
    assert rank["needed"] and not rank["compiled_late"]
    assert rank["host_readers"] <= {"MlaBuilder._build_decode"}  # of vLLM's `query_start_loc_cpu`


def test_the_entry_point_only_adds_names(new_process):
    assert new_process[1] == {
        "back ends": {"CUTE_KERNELS", "CUTE_KERNELS_MLA", "CUTE_KERNELS_MLA_SPARSE"},
        "replaced": [],
        "imported": ["cute_kernels.plugins.vllm"],
    }


def test_the_command_line_takes_the_names(engine, deepseek):
    flags = (
        "--attention-backend CUTE_KERNELS_MLA --attention-config.mla_prefill_backend CUTE_KERNELS "
        "--additional-config.cute_kernels.max_fused_tokens 0"
    )
    assert engine.call("parse", ["--model", deepseek.path, *flags.split()]) == (
        "CUTE_KERNELS_MLA",
        "CUTE_KERNELS",
        {"cute_kernels": {"max_fused_tokens": 0}},
    )


def test_smollm_generates_text_on_the_compiled_kernels(engine, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.path)
    vllm = engine.start(smollm, "CUTE_KERNELS", kv_cache_memory_bytes=8 << 20)
    run = vllm.generate([tokenizer.encode("The capital of France is")], tokens=2, on="ptxcheck")
    assert tokenizer.decode(run.tokens[0]) == " Paris."
    assert run.error(smollm) < 0.125  # its likeliest logits are from 16 to 32, where bf16 has steps of that size
    assert run.launches == {"append_kv": 2 * 30, "attention_decode": 2 * 30}  # steps times layers
    assert not run.ranks[0]["compiled_late"]


def test_a_window_and_a_softcap_in_padded_graphs_of_any_batch(engine, tmp_path):
    gemma = models.tiny_gemma(tmp_path)
    vllm = engine.start(gemma, "CUTE_KERNELS", graphs="FULL")
    run = vllm.generate(*ROUNDS, tokens=3)
    assert run.error(gemma) < BF16_BOUND
    for wrong in ({"sliding_window": 13}, {"attn_logit_softcapping": None}, {"query_pre_attn_scalar": 96}):
        assert run.error(models.changed(gemma, **wrong)) > 5 * BF16_BOUND
    assert {"new_tokens": [1, 10, 13], "padding": 8, "graph": "FULL"} in run.steps
    assert run.requests[-1]["cached"] == 32
    assert_requests_neither_compile_nor_wait(vllm)


# e5m2 has one bit fewer.
@pytest.mark.parametrize(("cache", "bound"), [("fp8", FP8_BOUND), ("fp8_e5m2", 2 * FP8_BOUND)])
def test_a_grouped_query_model_on_an_8_bit_cache_with_scales(engine, tmp_path, cache, bound):
    gemma = models.tiny_gemma(tmp_path)
    vllm = engine.start(gemma, "CUTE_KERNELS", kv_cache_dtype=cache)
    assert_requests_neither_compile_nor_wait(vllm)
    for scales in ((0.03, 0.1), ([0.03, 0.2], [0.1, 0.02])):
        vllm.ask("set_cache_scales", *scales)
        assert vllm.generate(*ROUNDS, tokens=2).error(gemma) < bound
    vllm.ask("set_cache_scales", [0.03, 1e-7], [0.1, 1e-7])  # at which the second head's values saturate
    assert vllm.generate(*ROUNDS, tokens=2).error(gemma) > 3 * bound


def test_a_grouped_query_model_accepts_its_own_drafts(engine, tmp_path):
    gemma = models.tiny_gemma(tmp_path)
    drafts = {"method": "draft_model", "model": gemma.path, "num_speculative_tokens": 3}
    vllm = engine.start(gemma, "CUTE_KERNELS", graphs="FULL_AND_PIECEWISE", speculative_config=drafts)
    run = vllm.generate(SHORT_PROMPTS, tokens=9)
    assert run.error(gemma) < BF16_BOUND
    assert [step["new_tokens"] for step in run.steps[1:]] == [[4, 4], [4, 4]]
    assert all(len(set(tokens)) > 3 for tokens in run.tokens)  # so a draft cannot be right by repeating


def test_sparse_mla_on_the_compiled_kernels(engine, tmp_path, deepseek):
    sparse = models.sparse_deepseek(tmp_path)
    vllm = engine.start(
        sparse, "CUTE_KERNELS_MLA_SPARSE", graphs="FULL_DECODE_ONLY", kv_cache_dtype="fp8_ds_mla", block_size=None
    )
    assert vllm.ask("page_size") == 64
    run = vllm.generate(SHORT_PROMPTS, tokens=2, on="ptxcheck")
    assert run.error(sparse) < FP8_BOUND
    assert run.launches == {"append_mla": 2 * 2, "mla_decode": 2 * 2}  # steps times layers
    assert not run.ranks[0]["compiled_late"]

    run = vllm.generate(*ROUNDS, tokens=3)
    assert run.error(sparse) < FP8_BOUND
    assert run.error(deepseek) > 5 * FP8_BOUND  # the same weights, attending to every key
    assert_requests_neither_compile_nor_wait(vllm)
    (line,) = vllm.ask("get_log")
    assert "because its attention is sparse" in line


def start_with_indexer(engine, checkpoint, limits, **options):
    return engine.start(
        checkpoint,
        "CUTE_KERNELS_MLA_SPARSE",
        model_class_overrides=models.CUDA_CLASSES,
        graphs="FULL_DECODE_ONLY",
        additional_config={"cute_kernels": limits, "fp8_kernel": "deep_gemm"},
        **options,
    )


class TestGlm5InVllmsClassForGpus:
    """The second layer shares the first's selection. A step of over 24 tokens takes vLLM's projections and writers."""

    @pytest.fixture(scope="class")
    def glm(self, tmp_path_factory):
        return models.with_indexer(tmp_path_factory.mktemp("glm"), "glm_moe_dsa", indexer_types=["full", "shared"])

    @pytest.fixture(scope="class")
    def vllm(self, engine, glm):
        return start_with_indexer(engine, glm, {"max_fused_tokens": 24})

    def test_the_compiled_kernels_match_transformers_past_topk(self, vllm, glm):
        run = vllm.generate([ROUNDS[0][1][:26]], tokens=2, on="ptxcheck")
        assert run.error(glm) < BF16_BOUND
        assert [step["graph"] for step in run.steps] == ["NONE", "FULL"]
        in_each_step = {"index_scores": 2, "select_keys": 2, "mla_decode": 2 * 2}
        in_fused_steps = {"index_finish": 1, "mla_prolog_down": 1, "mla_prolog_up": 1, "linear": 4}
        in_fused_steps |= {"mla_prolog_down_beside_linear": 1, "mla_prolog_up_beside_linear": 1}
        assert {
            name: count for name, count in run.launches.items() if name != "merge_splits"
        } == in_each_step | in_fused_steps
        assert not run.ranks[0]["compiled_late"]
        assert vllm.ask("get_log") == ["cute-kernels runs the whole sparse MLA layer, with its indexer."]

    def test_chunks_mixed_batches_and_a_cached_prefix(self, vllm, glm):
        run = vllm.generate(*ROUNDS, tokens=3)
        assert run.error(glm) < BF16_BOUND
        assert [step["new_tokens"] for step in run.steps[:2]] == [[5, 27], [1, 10, 13]]
        assert run.requests[-1]["cached"] == 32

    @pytest.mark.parametrize("fault", ["lowest scores", "index rope order"])
    def test_a_wrong_selection_fails_by_a_wide_margin(self, vllm, glm, fault):
        assert vllm.generate([ROUNDS[0][1][:24]], tokens=8, fault=fault).error(glm) > 5 * BF16_BOUND

    def test_no_request_compiles_or_reads_the_gpus_memory(self, vllm):
        assert_requests_neither_compile_nor_wait(vllm)

    def test_the_weights_are_vllms_own_and_follow_a_reload(self, vllm, glm, tmp_path):
        before = vllm.ask("fused_weights")
        owners = {name: before[name][2] for name in ("key", "query", "gamma", "beta", "down", "output")}
        assert owners == {
            "key": "indexer.wk.weight",
            "query": "indexer.wq_b.weight",
            "gamma": "indexer.k_norm.weight",
            "beta": "indexer.k_norm.bias",
            "down": "fused_qkv_a_proj.weight",
            "output": "o_proj.weight",
        }
        other = models.with_indexer(tmp_path, "glm_moe_dsa", indexer_types=["full", "shared"], seed=1)
        vllm.ask("reload_weights", weights_path=other.path)
        assert vllm.generate([ROUNDS[0][1][:24]], tokens=3).error(other) < BF16_BOUND
        assert vllm.ask("fused_weights") == before


def test_deepseek_v32_on_a_cache_that_vllms_writer_shares_with_ours(engine, tmp_path):
    checkpoint = models.with_indexer(tmp_path, "deepseek_v32")
    vllm = start_with_indexer(engine, checkpoint, {"max_fused_tokens": 16}, kv_cache_dtype="fp8_ds_mla")
    assert vllm.generate([ROUNDS[0][1][:20]], tokens=8).error(checkpoint) < FP8_BOUND


def test_deepseek_v32_in_fp8_verifies_drafts(engine, tmp_path):
    """The second draft reuses the first's selection. Only the verified tokens have an oracle."""
    make = functools.partial(
        models.with_indexer, model_type="deepseek_v32", fp8_blocks=True, ue8m0=True, index_share_for_mtp_iteration=True
    )
    checkpoint = models.deepseek_with_drafter(tmp_path, make)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    vllm = start_with_indexer(engine, checkpoint, {}, speculative_config=drafts)
    assert vllm.ask("fused_weights")["query_scale"][1:] == (torch.int32, "indexer.wq_b.weight_scale_inv")
    run = vllm.generate([ROUNDS[0][1][:22], ROUNDS[0][2]], tokens=4)
    assert run.error(models.rounding_activations(checkpoint)) < FP8_BOUND
    assert run.steps[1] == {"new_tokens": [3, 3], "padding": 6, "graph": "FULL"}
    assert_requests_neither_compile_nor_wait(vllm)


@pytest.mark.parametrize("max_fused_tokens", [0, 1024])
def test_dense_mla_on_an_fp8_cache_with_a_scale(engine, deepseek, max_fused_tokens):
    limits = {"cute_kernels": {"max_fused_tokens": max_fused_tokens}}
    vllm = engine.start(deepseek, "CUTE_KERNELS_MLA", kv_cache_dtype="fp8", additional_config=limits)
    assert vllm.generate(*ROUNDS, tokens=3).error(deepseek) < FP8_BOUND
    assert_requests_neither_compile_nor_wait(vllm)
    vllm.ask("set_cache_scales", 0.03)
    assert vllm.generate(*ROUNDS, tokens=3).error(deepseek) < FP8_BOUND
    vllm.ask("set_cache_scales", 1e-3)  # at which most values saturate
    assert vllm.generate(*ROUNDS, tokens=3).error(deepseek) > 5 * FP8_BOUND


@pytest.mark.parametrize(
    ("backend", "options", "reason"),
    [
        ("CUTE_KERNELS", {}, "MLA not supported"),
        ("CUTE_KERNELS_MLA_SPARSE", {}, "non-sparse not supported"),
        ("CUTE_KERNELS_MLA", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ("CUTE_KERNELS_MLA", {"block_size": 24}, "block_size not supported"),
    ],
)
def test_what_a_back_end_cannot_serve_is_refused_at_start_up(engine, deepseek, backend, options, reason):
    with pytest.raises(ValueError, match=reason):
        engine.start(deepseek, backend, **options)
