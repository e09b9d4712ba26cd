"""The further forms of a layer's calls that vLLM and SGLang make through the drop-ins."""

from dataclasses import replace

from cute_kernels.bench.calls import Recipe
from cute_kernels.bench.inputs import FP32
from cute_kernels.bench.layers.gqa import GqaLayer
from cute_kernels.bench.layers.mla import MlaLayer
from cute_kernels.bench.layers.two_pools import TwoPoolLayer
from cute_kernels.formats import INTERLEAVED_PAGE_STEP

# FlashMLA's callers pad a rank's heads to 64 or 128, and context parallelism gathers several ranks'
# heads.
_MORE_HEADS = (32, 64, 128)


def engine_recipes(layer: MlaLayer | GqaLayer | TwoPoolLayer) -> list[Recipe]:
    if isinstance(layer, TwoPoolLayer):
        return _two_pools(layer)
    return _mla(layer) if isinstance(layer, MlaLayer) else _gqa(layer)


def _gqa(layer: GqaLayer) -> list[Recipe]:
    # vLLM passes no scales for a cache that was not calibrated, and that is the same kernel as for
    # numbers.
    forms = [layer]
    if layer.kv_scales in ("tensor", "head"):
        forms.append(replace(layer, kv_scales="number"))
    writers: list[Recipe] = []
    if layer.is_nvfp4 and layer.page_size % INTERLEAVED_PAGE_STEP == 0:
        interleaved = [replace(form, interleaved_scales=True) for form in forms]
        forms += interleaved
        writers += [form.append_kv for form in interleaved]
    # On these, vLLM rounds the queries too.
    if layer.is_nvfp4 or (layer.cache == "fp8" and layer.kv_scales != "token"):
        forms += [replace(form, fp8_query=True) for form in forms]
    if layer.sinks:
        forms += [replace(form, sink_dtype=FP32) for form in forms]
    return [*writers, *(form.attention for form in forms)]


def _two_pools(layer: TwoPoolLayer) -> list[Recipe]:
    # FlashInfer's callers put a cache's scale into the softmax's and the output's.
    unscaled = replace(layer, static_scales=False)
    more_heads = [heads for heads in _MORE_HEADS if heads > layer.heads]
    forms = [unscaled, *(replace(unscaled, heads=heads) for heads in more_heads)]
    # `flash_mla_sparse_fwd` is given the keys of both pools widened, in one buffer.
    buffers = [replace(form, cache="auto", page_size=1, topk=0).sparse_mla for form in forms]
    return [*(recipe for form in forms for recipe in form.recipes()), *buffers]


def _mla(layer: MlaLayer) -> list[Recipe]:
    forms = [layer]
    if layer.cache == "fp8":  # FlashInfer's and FlashMLA's callers round the queries too
        forms.append(replace(layer, fp8_query=True))
    forms += [
        replace(form, heads=heads) for form in forms for heads in _MORE_HEADS if heads > layer.heads
    ]
    recipes: list[Recipe] = [form.mla_decode for form in forms]

    if layer.topk:
        # `flash_mla_sparse_fwd` is given the keys widened, in a buffer that has no pages.
        buffers = [replace(form, cache="auto", page_size=1, fp8_query=False) for form in forms]
        recipes += [form.sparse_mla for form in (*forms, *buffers)]

    # A prompt goes through `flash_attn_varlen_func` on expanded keys and values.
    expanded = GqaLayer(
        heads=layer.heads,
        kv_heads=layer.heads,
        head_dim=layer.nope + layer.widths[1],
        value_dim=layer.value,
        dtype=layer.dtype,
        cache="auto",
        paged=False,
    )
    # vLLM pads the values to the keys' width where its own FlashAttention could not take two
    # widths.
    padded = replace(expanded, value_dim=max(expanded.widths))
    return [*recipes, expanded.attention, padded.attention]
