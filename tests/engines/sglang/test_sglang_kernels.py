"""SGLang's scheduler generates on the compiled kernels, in ptxcheck."""

import transformers

from tests.engines.checkpoints import random_prompt
from tests.engines.sglang.answers import BF16, E4M3, assert_right
from tests.engines.sglang.runs import run

LAYERS = 2
PROMPTS = [random_prompt(3), random_prompt(16, seed=1)]  # the second's next token opens a page


def serve(checkpoint, rounds, tokens, **options):
    served = run("serve", checkpoint.path, rounds, tokens, executor="kernels", **{"page_size": 16} | options)
    print(dict(served.launches))
    assert [len(answer.tokens) for answer in served.answers] == [tokens] * sum(map(len, rounds))
    assert not served.compiled_late
    return served


def assert_fused(served, passes):
    """A layer is two launches of the prolog, one of attention and two of the output, and perhaps a merge."""
    launches, calls = served.launches, LAYERS * passes
    assert served.fused_layers == LAYERS and served.copied_bytes == 0
    assert launches["mla_prolog_down"] == launches["mla_prolog_up"] == calls
    assert launches["mla_decode"] + launches["mla_wide"] == calls
    assert launches["linear"] == 2 * calls
    assert not launches["append_mla"]


def test_deepseek_takes_the_fused_layer_and_decodes_in_a_padded_graph(models):
    served = serve(models["deepseek"], [PROMPTS], 3, in_graph=True)
    assert_fused(served, passes=4)  # the prompts, the capture and two replays
    assert not served.warnings
    assert_right(models["deepseek"], served.answers, BF16)


def test_fp8_blocks_are_read_in_place_beside_an_fp8_cache(models):
    served = serve(models["deepseek_fp8"], [PROMPTS[:1]], 2, kv_cache_dtype="fp8_e4m3")
    assert_fused(served, passes=2)
    assert_right(models["deepseek_fp8"], served.answers, E4M3)


def test_scales_are_read_as_deepgemm_packs_them(models):
    served = serve(models["deepseek_ue8m0"], [PROMPTS[:1]], 2, change=["pack_scales_as_deepgemm"])
    assert_fused(served, passes=2)
    assert_right(models["deepseek_ue8m0"], served.answers, BF16)  # so few tokens are not quantised


def test_a_prompt_is_expanded_in_chunks_and_then_decoded_by_the_fused_layer(models):
    prompt = random_prompt(22)
    served = serve(models["deepseek"], [[prompt]], 2, change=["expand_short_prompts"], chunked_prefill_size=16)
    assert_fused(served, passes=1)
    # The first chunk sees itself. The second sees itself, and then the first.
    assert served.launches["attention_decode"] == 3 * LAYERS
    assert_right(models["deepseek"], served.answers, BF16)


def test_sglangs_own_mla_layer_runs_our_attention(models):
    served = serve(models["deepseek_lite"], [PROMPTS[:1]], 2)
    assert served.launches["append_mla"] == served.launches["mla_decode"] == 2 * LAYERS
    assert not served.launches["mla_prolog_down"]
    assert_right(models["deepseek_lite"], served.answers, BF16)


def test_windows_and_sinks_on_a_scaled_fp8_cache_decode_in_a_padded_graph(models):
    options = {"kv_cache_dtype": "fp8_e4m3", "change": ["give_cache_scales"]}
    served = serve(models["granite_swa"], [PROMPTS], 3, in_graph=True, **options)
    assert served.pool == "SWAKVPool"
    assert served.launches["append_kv"] == served.launches["attention_decode"] == 4 * LAYERS
    assert_right(models["granite_swa"], served.answers, E4M3)


def test_smollm_writes_text(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm.path)
    served = serve(smollm, [[tokenizer.encode("The capital of France is")]], 2, enable_fp32_lm_head=True)
    layers = smollm.oracle.config.num_hidden_layers
    assert served.launches["append_kv"] == served.launches["attention_decode"] == 2 * layers
    assert tokenizer.decode(served.answers[0].tokens) == " Paris."
    assert_right(smollm, served.answers, 0.1)  # thirty layers in bf16
