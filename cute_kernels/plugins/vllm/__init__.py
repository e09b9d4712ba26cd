"""The plugin for vLLM 0.36. docs/vllm.md shows its use.

gqa, mla, sparse, prefill    a back end each
common                       what they share
fused_layer                  the fused layer in place of vLLM's MLA layer
sparse_layer                 the indexer and the fused layer in DeepSeek-V3.2 and GLM-5
index_keys                   the back end of that indexer's cache
layer_weights                which of vLLM's layers those can stand for, and their weights
options                      its settings

`register` only adds names. vLLM imports a back end's module when the user selects that name.
"""

from enum import Enum

GQA = "CUTE_KERNELS"
MLA = "CUTE_KERNELS_MLA"
SPARSE_MLA = "CUTE_KERNELS_MLA_SPARSE"
MLA_PREFILL = "CUTE_KERNELS"  # vLLM lists these back ends apart from the others

_BACKENDS = {
    GQA: f"{__name__}.gqa.GqaBackend",
    MLA: f"{__name__}.mla.MlaBackend",
    SPARSE_MLA: f"{__name__}.sparse.SparseMlaBackend",
}
_PREFILL_BACKENDS = {MLA_PREFILL: f"{__name__}.prefill.PrefillBackend"}


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, perhaps more than once."""
    # Imported here, so that tools can list the library's modules without vLLM.
    from vllm.v1.attention.backends import registry  # noqa: PLC0415
    from vllm.v1.attention.backends.mla.prefill import registry as prefill  # noqa: PLC0415

    for name, path in _BACKENDS.items():
        if name not in registry.AttentionBackendEnum.__members__:
            registry.register_backend(name, path)
            _make_picklable(registry.AttentionBackendEnum[name])
    for name, path in _PREFILL_BACKENDS.items():
        if name not in prefill.MLAPrefillBackendEnum.__members__:
            prefill.register_mla_prefill_backend(name, path)
            _make_picklable(prefill.MLAPrefillBackendEnum[name])


def _make_picklable(member: Enum) -> None:
    """A spawned process unpickles its config before it loads plugins, and would lack the name."""
    vars(member)["__reduce_ex__"] = lambda protocol: (_registered, (type(member), member.name))


def _registered(names: type[Enum], name: str) -> Enum:
    register()
    return names[name]
