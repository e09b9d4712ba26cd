"""The plugin's bookkeeping under SGLang's scheduler. The operators run their reference, which is quick."""

import json
import shutil

import pytest

from tests.engines.checkpoints import random_prompt
from tests.engines.sglang.answers import BF16, E4M3, assert_right, errors
from tests.engines.sglang.runs import run

PROMPTS = [random_prompt(5), random_prompt(46, seed=1)]
KEPT = "Keeping SGLang's own MLA layer, with our attention inside: "
DRAFTS = (
    "--speculative-algorithm STANDALONE --speculative-draft-model-path {path} "
    "--speculative-num-steps 3 --speculative-num-draft-tokens 4 "
)


def serve(checkpoint, rounds=(PROMPTS,), tokens=4, **options):
    served = run("serve", checkpoint.path, rounds, tokens, **{"page_size": 16} | options)
    assert [len(answer.tokens) for answer in served.answers] == [tokens] * sum(map(len, rounds))
    return served


def drafting(path):
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": str(path),
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }


def copy_with(checkpoint, folder, **fields):
    shutil.copytree(checkpoint.path, folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return str(folder)


def test_until_it_is_selected_the_plugin_only_offers_its_name(models):
    path = models["llama"].path
    answers, hooks, modules = run("footprint", path, PROMPTS[0])
    assert not hooks and modules == {"options"}
    assert_right(models["llama"], answers, BF16)
    assert run("resolve", path, "--attention-backend torch_native") == {"backend": "torch_native", "page_size": 1}
    assert run("resolve", path, "--attention-backend cute_kernels") == {"backend": "cute_kernels", "page_size": 64}


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("deepseek", []),
        ("deepseek", ["expand_short_prompts"]),
        ("gpt_oss", []),
        ("gemma2", ["keep_heads_outermost"]),
        ("llama4_text", ["rotate_as_llama4"]),
    ],
)
def test_a_prompt_in_chunks_and_then_a_cached_prefix(models, model, change):
    again = [PROMPTS[1][:40] + random_prompt(9, seed=2), random_prompt(4, seed=3)]
    served = serve(models[model], [PROMPTS, again], chunked_prefill_size=32, change=change)
    assert served.batches["EXTEND"] >= 3
    assert [answer.cached_tokens for answer in served.answers] == [0, 0, 32, 0]
    assert_right(models[model], served.answers, BF16)


@pytest.mark.parametrize("model", ["deepseek", "granite_swa"])
def test_chunks_and_decoding_in_one_batch(models, model):
    served = serve(models[model], chunked_prefill_size=32, enable_mixed_chunk=True, records=True)
    assert served.batches["MIXED"]
    assert_right(models[model], served.steps["EXTEND"] + served.steps["DECODE"], BF16)


@pytest.mark.parametrize(
    ("model", "options", "bound"),
    [
        ("deepseek", {"page_size": None, "dtype": "float16"}, BF16),
        (
            "deepseek",
            {"kv_cache_dtype": "fp8_e4m3", "chunked_prefill_size": 32, "change": ["expand_short_prompts"]},
            E4M3,
        ),
        ("deepseek", {"decode_attention_backend": "torch_native"}, BF16),
        ("deepseek", {"change": ["compile_decoding"]}, BF16),
        ("deepseek", {"in_graph": True}, BF16),
        ("granite_swa", {"change": ["compile_decoding"]}, BF16),
        ("granite_swa", {"disable_hybrid_swa_memory": True, "change": ["give_cache_scales"]}, BF16),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, 2 * E4M3),  # with one bit fewer
    ],
)
def test_other_settings(models, model, options, bound):
    served = serve(models[model], **options)
    assert served.fused_layers == (2 if model == "deepseek" else 0)
    assert_right(models[model], served.answers, bound)


@pytest.mark.parametrize("model", ["deepseek", "granite_swa"])
def test_every_pass_of_drafting_and_verifying_is_right(models, model, tmp_path):
    # The model drafts for itself. Under V3's name SGLang would look for a prediction layer instead.
    renamed = {"architectures": ["DeepseekV2ForCausalLM"]} if model == "deepseek" else {}
    served = serve(models[model], tokens=6, records=True, **drafting(copy_with(models[model], tmp_path, **renamed)))
    assert set(served.steps) == {"EXTEND", "DECODE", "TARGET_VERIFY", "DRAFT_EXTEND_V2"}
    for answers in served.steps.values():
        assert_right(models[model], answers, BF16)


@pytest.mark.parametrize(("model", "moving", "bound"), [("deepseek", False, BF16), ("deepseek_fp8", True, E4M3)])
def test_the_fused_layer_follows_a_reload(models, model, moving, bound):
    retrained = models[f"{model}_retrained"]
    served = serve(models[model], change=[("reload", retrained.path, moving)])
    assert served.fused_layers == 2 and served.copied_bytes == 0
    assert_right(retrained, served.answers, bound)


LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"], "lora_backend": "triton"}


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("deepseek_lite", {}, "the model has no low-rank query"),
        ("deepseek", LORA | {"change": ["pin_no_memory"]}, "LoRA is enabled"),
        ("deepseek", {"change": ["expand_short_prompts"]}, "expanded attention is quicker (long prompts only)"),
        ("deepseek", {"change": ["fuse_few_tokens"]}, "its products are quicker (steps of over 8 tokens only)"),
    ],
)
def test_sglangs_own_layer_is_kept_and_the_reason_logged_once(models, model, options, reason):
    served = serve(models[model], **options)
    assert served.warnings == [KEPT + reason]
    assert_right(models[model], served.answers, BF16)


def test_rope_in_halves_keeps_sglangs_layer(models):
    served = serve(models["deepseek_halves"], rounds=[])  # which cannot run that RoPE on a CPU
    assert served.warnings == [KEPT + "the model's RoPE is not plain or YaRN on interleaved pairs"]
    assert not served.fused_layers


@pytest.mark.parametrize(
    ("model", "options", "kernels"),
    [
        ("deepseek", {}, {"mla_decode", "mla_wide", "attention_prefill"}),
        ("deepseek_fp8", {"kv_cache_dtype": "fp8_e4m3"}, {"mla_decode", "mla_wide"}),
        ("granite_swa", {}, {"attention_decode", "attention_prefill"}),
    ],
)
def test_start_up_asks_for_every_kernel_that_requests_launch(models, model, options, kernels):
    # FP8 leaves out the expanded form, since SGLang's own FP8 product does not run on a CPU.
    lengths = [[1], [40, 2, 17], [200], [250, 250, 250]] + [[700]] * (model != "deepseek_fp8")
    rounds = [[random_prompt(length, seed=length + index) for index, length in enumerate(each)] for each in lengths]
    served = serve(models[model], rounds, tokens=2, executor="names", **options)
    assert kernels <= set(served.launches)
    assert not served.compiled_late


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        ("llama", "--page-size 1", "must be a multiple of 16"),
        ("deepseek", "--kv-cache-dtype fp8_e5m2", "MLA's 8-bit cache is fp8_e4m3"),
        (
            "llama",
            "--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 1",
            "is NGRAM, and must be one of",
        ),
        ("llama", DRAFTS + "--speculative-eagle-topk 2 --page-size 1", "a tree of drafts needs a custom mask"),
        ("llama", "--cuda-graph-backend-prefill full", "must be breakable or disabled"),
        ("deepseek", "--tp-size 2 --dcp-size 2", "no context parallelism"),
        ("llama", DRAFTS + "--speculative-eagle-topk 1 --speculative-draft-window-size 64", "window-size is set"),
    ],
)
def test_what_the_back_end_cannot_do_is_refused_from_the_arguments(models, model, flags, reason):
    path = models[model].path
    refusal = run("resolve", path, f"--attention-backend cute_kernels {flags.format(path=path)}")
    assert refusal.startswith("The cute_kernels attention back end cannot serve this") and reason in refusal


def test_a_layer_that_the_kernels_cannot_serve_is_refused_at_start_up(models):
    with pytest.raises(ValueError, match=r"cannot serve layer 0: its latent and rotary widths are \(256, 64\)"):
        serve(models["deepseek_narrow"], rounds=[])


@pytest.mark.parametrize(
    ("model", "change", "bound"),
    [
        ("deepseek", ["frequencies_reversed"], BF16),
        ("deepseek", ["halves_in_the_cache"], BF16),
        ("deepseek", ["scale_without_yarn"], BF16),
        ("deepseek", ["tables_outside_the_graph"], BF16),
        ("deepseek", ["slots_one_late"], BF16),
        ("deepseek_fp8", ["scales_of_other_blocks"], E4M3),
        ("granite_swa", ["window_one_short"], BF16),
        ("granite_swa", [("without", "sinks")], BF16),
        ("gemma2", [("without", "softcap")], BF16),
        ("llama4_text", ["rotate_as_llama4", ("without", "chunk")], BF16),
    ],
)
def test_a_fault_fails_by_a_wide_margin(models, model, change, bound):
    served = serve(models[model], change=change, in_graph="tables_outside_the_graph" in change)
    worst = errors(models[model], served.answers).max()
    print(f"largest error {worst:.3f}")
    assert worst > 4 * bound
