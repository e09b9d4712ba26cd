"""`enable` on DeepSeek-V3.2 and GLM-5: past topk, the reference gives what their eager attention does in 8 bits."""

import copy

import pytest
import torch
import transformers

from cute_kernels.nn import huggingface
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.target import B200
from tests.helpers.accuracy import assert_rows_within
from tests.helpers.indexers import scoring_in_e4m3
from tests.helpers.tiny_models import SPARSE_CONFIGS, RoundingCache, generated, logits, padding_mask, tiny_model
from tests.integration.test_huggingface_mla import ONE_STEP, PADDED, STATIC, assert_generates_alike


def pair(name="glm_moe_dsa", **changes):
    plain = tiny_model(name, "eager", **changes)
    return huggingface.enable(copy.deepcopy(plain)), scoring_in_e4m3(plain)


@pytest.mark.parametrize("name", SPARSE_CONFIGS)
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        pytest.param(PADDED, {}, id="padded"),
        pytest.param(PADDED[:1, :6], {"max_new_tokens": 6}, id="growing past topk"),
        pytest.param(PADDED, {"num_beams": 3, "max_new_tokens": 6}, id="beams"),
        pytest.param(PADDED, {"prefill_chunk_size": 4}, id="chunks"),
        pytest.param(PADDED[1:], {"prompt_lookup_num_tokens": 3, "max_new_tokens": 20}, id="drafts"),
        pytest.param(PADDED, STATIC, id="static"),
        pytest.param(PADDED, STATIC | {"num_beams": 3, "max_new_tokens": 6}, id="static beams"),
        pytest.param(PADDED, STATIC | {"prefill_chunk_size": 4}, id="static chunks"),
    ],
)
def test_generate_gives_eager_attention_on_rounded_rows(name, mask, options):
    assert_generates_alike(*pair(name), mask, **options)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_padding_may_stand_anywhere_as_the_cache_grows_past_its_pages(is_static):
    model, plain = pair("deepseek_v32", num_hidden_layers=1)
    mask, steps = padding_mask(140, (0, 140), (9, 100)), [5, 1, 60, 1, 72, 1]
    mask[0, 30:66] = 0
    cache = transformers.StaticCache(model.config, max_cache_len=150) if is_static else None
    expected = logits(plain, mask, steps, RoundingCache(plain))
    assert_rows_within(logits(model, mask, steps, cache), expected, ONE_STEP)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_a_cache_may_be_cropped_across_a_page_reordered_and_reset(is_static):
    model, _ = pair(num_hidden_layers=2)
    tokens = torch.randint(3, 64, (2, 70), generator=torch.Generator().manual_seed(0))
    expected = model(tokens, use_cache=False).logits
    cache = transformers.StaticCache(model.config, 80) if is_static else transformers.DynamicCache(config=model.config)
    model(tokens.flip(1), cache=cache)
    cache.reset()
    model(torch.cat((tokens[:, :20], tokens[:, 20:].flip(1)), 1).flip(0), cache=cache)
    cache.crop(-50)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert_rows_within(model(tokens[:, 20:], cache=cache).logits, expected[:, 20:], ONE_STEP)
    held = [[(pool.dtype, pool.shape[3]) for pool in layer.compressed_states.values()] for layer in cache.layers]
    assert held == [[(torch.uint8, 132)], []]  # the second layer shares the first's selection


@pytest.mark.parametrize("fault", ["lowest scores", "rope order", "every key"])
def test_these_models_show_a_wrong_selection_by_a_wide_margin(fault):
    model, plain = pair()
    layer = model.model.layers[0].self_attn.forward.layer
    if fault == "lowest scores":
        layer.indexer.key[128:].neg_()
    elif fault == "rope order":
        vars(layer.indexer)["interleaved"] = False
    else:
        model, _ = pair(index_topk=16)
    expected = logits(plain, PADDED, [14, 1], RoundingCache(plain))
    with pytest.raises(AssertionError):
        assert_rows_within(logits(model, PADDED, [14, 1]), expected, 20 * ONE_STEP)


def test_the_class_and_not_the_config_says_how_the_indexer_pairs_its_channels():
    assert_generates_alike(*pair("deepseek_v32", indexer_rope_interleave=True))


def test_the_indexers_weights_are_followed_and_the_model_switches_back():
    model, plain = pair()
    with torch.no_grad():
        for each in (model, plain):
            each.model.layers[0].self_attn.indexer.wk.weight.neg_()
    assert_generates_alike(model, plain)
    model.set_attn_implementation("eager")
    assert torch.equal(generated(scoring_in_e4m3(model), PADDED).logits[-1], generated(plain, PADDED).logits[-1])


def test_what_a_call_cannot_do_is_refused():
    model, plain = pair()
    starts = torch.tensor([0, 7, 15], dtype=torch.int32)
    for options, message in [
        ({"cu_seq_lens_q": starts}, "cu_seq_lens_q is set"),
        ({"attention_mask": 1 + (torch.arange(15)[None] > 6)}, "may pack sequences"),
        ({"cache": transformers.DynamicCache()}, "make it with the model's config"),
        ({"cache": transformers.StaticCache(model.config, 14)}, "no room"),
        ({"cache": plain(PADDED[:1]).cache}, r"already holds torch\.float32 keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(PADDED[:1], **options)
    with pytest.raises(ValueError, match="differs from the one that the cached tokens came with"):
        model(PADDED[:, -1:], cache=model(PADDED, attention_mask=PADDED).cache)


@pytest.mark.parametrize(
    ("changes", "message"), [({"index_topk": 4096}, "topk is 4096"), ({"index_n_heads": 72}, "72")]
)
def test_enable_refuses_a_selection_that_the_gpu_could_not_make_later(changes, message):
    model = tiny_model("deepseek_v32", "eager", num_hidden_layers=1, **changes).bfloat16()
    with intercepting(Rehearsal(B200, lambda *_: None)), pytest.raises(ValueError, match=f"select_keys: .*{message}"):
        huggingface.enable(model)
