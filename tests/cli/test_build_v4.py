"""After `cute-kernels build`, neither `V4Attention` nor the engines' calls for DeepSeek-V4 compile anything.

They run on meta tensors, which have no values. So this also shows that nothing is read on the host.
"""

import functools

import pytest
import torch

from cute_kernels.cli.models import layers_of
from cute_kernels.compat import flashinfer, flashmla, vllm
from tests.cli.test_build import BACK_ENDS, BF16, E4M3, FP32, empty, index, left_out_of_serving, write_config
from tests.helpers.v4_models import CONFIG, HIDDEN, V4Model

THREE_KINDS = CONFIG | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}


class NoHostCopies(torch.overrides.TorchFunctionMode):
    """Fails where a tensor is made from the host's values, which a graph could not capture."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert getattr(function, "__name__", "") not in ("tensor", "as_tensor", "new_tensor")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("arch", BACK_ENDS)
@pytest.mark.parametrize(
    ("cache", "index_cache"), [("fp8_ds_v4", "fp8"), pytest.param("fp8", "mxfp4", marks=pytest.mark.full)]
)
def test_the_layer_serves_with_what_was_built(tmp_path, cache, index_cache, arch):
    layers = [V4Model(ratio).layer(dtype=BF16).to("meta") for ratio in THREE_KINDS["compress_ratios"]]
    for layer in layers:
        layer.allocate_cache(99, format=cache, index_format=index_cache, requests=200, drafts=2)

    def serve(requests, tokens):
        table, lengths = index(requests, 32, dtype=torch.int64), index(requests, dtype=torch.int64)
        dense = layers[0].plan(table, lengths, tokens=tokens)
        ragged = layers[0].plan(table, lengths, tokens=requests * tokens, cu_seqlens_q=index(requests + 1))
        for layer in layers:
            with NoHostCopies():
                layer(empty(requests, tokens, HIDDEN), dense)
                layer(empty(requests * tokens, HIDDEN), ragged)

    built = layers_of(write_config(tmp_path, THREE_KINDS), cache=cache, index_cache=index_cache)
    assert not left_out_of_serving(built, arch, serve)


@pytest.mark.parametrize("drafts", [0, 1])
def test_so_does_a_layer_with_one_ring(tmp_path, drafts):
    """A prompt attends to a copy of the rings, which takes their strides and has more pages."""
    layer = V4Model(0).layer(dtype=BF16).to("meta").allocate_cache(9, requests=1, drafts=drafts)

    def serve(_, tokens):
        layer(empty(1, tokens, HIDDEN), layer.plan(index(1, 32), index(1), tokens=tokens))

    built = layers_of(write_config(tmp_path, CONFIG | {"compress_ratios": [0]}))
    assert not left_out_of_serving(built, "sm_100a", serve)


def padded_pool(page):
    """As vLLM and SGLang lay it out."""
    return empty(99, -(-page * 584 // 576) * 576, dtype=torch.uint8)[:, : page * 584].unflatten(1, (page, 1, 584))


def flash_mla(heads, requests, tokens):
    count = requests * tokens
    q, sinks, counts = empty(count, 1, heads, 512), empty(heads, dtype=FP32), index(count)
    decode = functools.partial(flashmla.flash_mla_with_kvcache, q, padded_pool(64), None, None, 512, None)
    window = {"indices": index(count, 1, 128), "topk_length": counts, "attn_sink": sinks}
    decode(**window)
    for page, topk in ((64, 512), (2, 8192)):
        extra = {"extra_indices_in_kvcache": index(count, 1, topk), "extra_topk_length": counts}
        decode(**window, **extra, extra_k_cache=padded_pool(page))
    flashmla.flash_mla_sparse_fwd(q[:, 0], empty(9000, 1, 512), index(count, 1, 640), 0.1, 512, sinks, counts)


def trtllm(dtype, heads, requests, tokens):
    count = requests * tokens
    window, compressed = (empty(99, 3, page, 512, dtype=dtype)[:, 1] for page in (64, 2))
    for columns in (128, 640):
        flashinfer.trtllm_batch_decode_sparse_mla_dsv4(
            empty(count, heads, 512, dtype=dtype),
            window,
            None,
            index(count, columns),
            compressed,
            index(count),
            index(requests),
            sinks=empty(heads, dtype=FP32),
            cum_seq_lens_q=index(requests + 1),
            max_q_len=tokens,
            sparse_indices_are_storage_offsets=True,
        )


@pytest.mark.parametrize("arch", BACK_ENDS)
@pytest.mark.parametrize(
    ("cache", "serve"),
    [
        ("fp8_ds_v4", flash_mla),
        ("fp8", functools.partial(trtllm, E4M3)),
        pytest.param("auto", functools.partial(trtllm, BF16), marks=pytest.mark.full),
    ],
    ids=["FlashMLA", "FlashInfer on e4m3", "FlashInfer on bf16"],
)
def test_the_engines_serve_with_what_was_built(cache, serve, arch):
    servers = [functools.partial(serve, heads) for heads in (8, 64, 128)]
    assert not left_out_of_serving(layers_of("deepseek-v4-flash", 8, cache=cache), arch, *servers)


@pytest.mark.parametrize(("latent", "rope", "topk"), [(256, 64, None), (512, 0, 2048)])
def test_so_they_do_on_rows_of_other_widths(tmp_path, latent, rope, topk):
    def serve(requests, tokens):
        count, pool = requests * tokens, empty(99, 64, latent + rope, dtype=E4M3)
        slots = index(count, dtype=torch.int64)
        vllm.concat_and_cache_mla(empty(count, latent), empty(count, rope), pool, slots, "fp8", empty(1, dtype=FP32))
        q, table = (
            empty(requests, tokens, 16, latent + rope, dtype=E4M3),
            index(count, topk) if topk else index(requests, 128),
        )
        flashinfer.trtllm_batch_decode_with_kv_cache_mla(
            q, pool, None, 128, latent, rope, table, index(requests), 9, topk or 0
        )

    config = {"model_type": "deepseek_v3", "kv_lora_rank": latent, "qk_rope_head_dim": rope, "index_topk": topk}
    assert not left_out_of_serving(layers_of(write_config(tmp_path, config), 8), "sm_100a", serve)
