"""The kinds of attention layer, and which kind each layer of a model is.

A kind holds what decides a layer's kernels. A mask's windows and chunks are values at run time, so
they make no new kind.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cute_kernels.formats import LATENT, MLA_WIDTHS, ROPE
from cute_kernels.models import defaults, v4
from cute_kernels.models.fields import Fields
from cute_kernels.models.v4 import V4Kind

FULL = "full_attention"
SLIDING = "sliding_attention"
INDEXED = "indexed_attention"
LINEAR = "linear_attention"

# Entries of `layer_types`. A hybrid layer has a recurrent state beside its keys.
_DENSE = (FULL, SLIDING, "chunked_attention", "attention", "hybrid", "hybrid_sliding")
_SPARSE = (INDEXED, "deepseek_sparse_attention")
_NO_ATTENTION = (LINEAR, "mamba", "conv", "mlp", "moe")

_GEMMA4 = ("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text")
_WITH_SINKS = ("gpt_oss", "flint", "granite_swa", "granitemoe_swa")
_WITH_BIAS = ("bloom", "mpt", "doge", "inkling_text", "inkling2_text", "inkling2_loop_text")
_MOST_LAYERS = 2**12  # each is looked at, so a mistyped count must not hang the reader


@dataclass(frozen=True)
class GqaKind:
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    softcap: float | None = None
    sinks: bool = False


@dataclass(frozen=True)
class MlaKind:
    hidden: int
    rank: int | None  # of the query; None where one matrix projects it
    heads: int
    nope: int
    value: int
    topk: int | None = None  # how many keys a sparse model's indexer selects
    widths: tuple[int, int] = (LATENT, ROPE)  # a row's latent channels and its rotary ones
    gate: bool = False  # whether a sigmoid multiplies the input of o_proj


Kind = GqaKind | MlaKind | V4Kind


def kinds_of_layers(config: Fields, family: str) -> tuple[Kind | None, ...]:
    """Returns each layer's kind, or None if it has no softmax attention.

    `family` is the model_type whose rules apply.
    """
    v4.refuse_later_versions(config, family)
    family_defaults = defaults.of(family)
    if listed := _listed_types(config):
        family_defaults["num_hidden_layers"] = len(listed)
    config = config.over(family_defaults)
    per_layer = _per_layer(config)
    kinds: list[Kind | None] = []
    for index, layer_type in enumerate(_layer_types(config, family)):
        try:
            fields = config.under(_overrides(config, family, index, layer_type))
            fields = fields.under(per_layer.get(index, {}))
            kinds.append(_kind(fields, family, layer_type))
        except ValueError as error:
            raise ValueError(f"layer {index} ({layer_type}): {error}") from None
    if not any(kinds):
        raise ValueError("the config's layer_types has no layer of softmax attention")
    return tuple(kinds)


def _listed_types(config: Fields) -> list[str]:
    pattern = config.items("hybrid_layer_pattern", int)
    listed = config.items(config.first_given("layer_types", "layers_block_type"), str)
    return listed or [SLIDING if is_sliding else FULL for is_sliding in pattern]


def _layer_types(config: Fields, family: str) -> list[str]:
    """Older configs have no `layer_types`, and each says it in a way of its own."""
    listed = _listed_types(config)
    count = config.size(config.first_given("num_hidden_layers", "n_layer", "num_layers"), 1)
    if count > _MOST_LAYERS:
        raise ValueError(f"the config has {count} layers; it must have at most {_MOST_LAYERS}")
    if listed and len(listed) < count:
        raise ValueError(
            f"the config has {count} layers, and lists the types of only {len(listed)}"
        )
    numbers = range(1, count + 1)

    if family in _GEMMA4:
        listed = listed or [SLIDING if number % 6 else FULL for number in numbers]
        return [*listed[: count - 1], FULL]  # whatever the list says
    if listed:
        return listed[:count]  # any more are a draft model's
    if family == "mimo_v2_flash":
        return [SLIDING if number > 1 and number % 6 else FULL for number in numbers]
    if family == v4.FAMILY:
        return v4.layer_types(config, count)
    if full := config.part("linear_attn_config").items("full_attn_layers", int):
        return [FULL if number in full else LINEAR for number in numbers]
    if interval := config.optional_size("full_attention_interval"):
        return [LINEAR if number % interval else FULL for number in numbers]
    if sparse := config.part("sparse_attention_config").items("sparse_attention_freq", int):
        return [INDEXED if is_sparse else FULL for is_sparse in sparse]
    return [FULL if config.get("index_topk") is None else INDEXED] * count


def _per_layer(config: Fields) -> dict[int, Mapping[str, Any]]:
    per_layer = config.part("per_layer_config")
    if not all(str(index).isdecimal() for index in per_layer.values):
        raise config.wrong("per_layer_config", "keyed by the numbers of layers")
    return {int(index): per_layer.part(index).values for index in per_layer.values}


def _overrides(config: Fields, family: str, index: int, layer_type: str) -> dict[str, Any]:
    """What `per_layer_config` would hold, in the models that say it otherwise."""
    overrides: dict[str, Any] = {}
    if family in _GEMMA4 and layer_type == FULL and "per_layer_config" not in config:
        overrides["head_dim"] = config.size("global_head_dim", 512)
        if config.flag("attention_k_eq_v", if_absent=family == "diffusion_gemma_text"):
            kv_heads = config.first_given("num_global_key_value_heads", "num_key_value_heads")
            overrides["num_key_value_heads"] = config.size(kv_heads)
    if layer_type == SLIDING:
        if family == "mimo_v2_flash":
            overrides["num_key_value_heads"] = 2 * config.size("num_key_value_heads")
        overrides |= config.part("attention_other_setting").values
        overrides |= {
            name.removeprefix("swa_"): config.get(name)
            for name in config.values
            if name.startswith("swa_")
        }
    if family == "mistral_large4_text":
        with_rope = config.items("no_rope_layers", int)[index:] or [(index + 1) % 4]
        if not with_rope[0]:
            overrides["qk_rope_head_dim"] = 0  # such a layer caches no rotary part
    if heads := config.items("num_attention_heads_per_layer", int)[index:]:
        overrides["num_attention_heads"] = heads[0]
    return overrides


def _kind(config: Fields, family: str, layer_type: str) -> Kind | None:
    if family == v4.FAMILY:
        return V4Kind.of(config, layer_type)
    if layer_type in _NO_ATTENTION:
        return None
    is_mla = config.get("kv_lora_rank") is not None or config.get("qk_nope_head_dim") is not None
    if layer_type not in _DENSE and not (layer_type in _SPARSE and is_mla):
        raise ValueError("no kernel computes attention of this type")
    if family in _WITH_BIAS or config.flag("alibi"):
        raise ValueError("it adds a bias to its scores, which no kernel does")
    return _mla(config, layer_type) if is_mla else _gqa(config, family, layer_type)


def _mla(config: Fields, layer_type: str) -> MlaKind:
    by_latent = [each for each in MLA_WIDTHS if each[0] == config.get("kv_lora_rank")]
    if not by_latent:
        raise config.wrong("kv_lora_rank", " or ".join(map(str, dict(MLA_WIDTHS))))
    widths = next((each for each in by_latent if each[1] == config.get("qk_rope_head_dim")), None)
    if widths is None:
        raise config.wrong("qk_rope_head_dim", " or ".join(str(rope) for _, rope in by_latent))
    # vLLM makes any MLA model sparse that has this field, so it counts even where transformers
    # drops it.
    read_topk = config.size if layer_type in _SPARSE else config.optional_size
    return MlaKind(
        hidden=config.size("hidden_size"),
        rank=config.optional_size("q_lora_rank"),
        heads=config.size("num_attention_heads"),
        nope=config.size("qk_nope_head_dim"),
        value=config.size("v_head_dim"),
        topk=read_topk("index_topk"),
        widths=widths,
        gate=config.flag("mla_use_output_gate"),
    )


def _gqa(config: Fields, family: str, layer_type: str) -> GqaKind:
    heads = config.size(config.first_given("num_attention_heads", "n_head"))
    kv_field = config.first_given("num_key_value_heads", "num_kv_heads", "num_attention_groups")
    kv_heads = config.size(kv_field, if_null=heads)
    if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
        kv_heads = 1
    if heads % kv_heads:
        raise ValueError(f"the config has {kv_heads} KV heads; that must divide its {heads} heads")

    dim_field = config.first_given("head_dim", "attention_head_dim", "kv_channels")
    head_dim = config.optional_size(dim_field)
    head_dim = head_dim or config.size(config.first_given("hidden_size", "n_embd")) // heads
    if layer_type == SLIDING:
        sinks = config.flag("add_swa_attention_sink_bias", if_absent=family == "mimo_v2_flash")
    else:
        sinks = config.flag("add_full_attention_sink_bias")
    applies_softcap = family != "gemma3_text"  # Gemma 3 keeps the field and does not apply it
    return GqaKind(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=config.size("v_head_dim", head_dim),
        softcap=config.optional_number("attn_logit_softcapping") if applies_softcap else None,
        sinks=sinks or family in _WITH_SINKS,
    )
