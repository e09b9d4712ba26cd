"""A DeepSeek-V4 layer's named tensors → checked, dequantised, and cut to one rank's groups."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from cute_kernels.formats import INDEX_CHANNELS, LATENT
from cute_kernels.models import V4Kind
from cute_kernels.nn.mla_weights import LayerTensors
from cute_kernels.nn.v4.compressor import Compressor
from cute_kernels.nn.v4.indexer import Indexer
from cute_kernels.ops.checks import FLOATS, check_tensor

# transformers' names for a layer's modules and tensors, and those in DeepSeek's checkpoints.
_COMPRESSOR_NAMES = {
    "kv_proj": "wkv",
    "gate_proj": "wgate",
    "kv_norm": "norm",
    "position_bias": "ape",
}
_PUBLISHED_NAMES = {
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "kv_norm": "kv_norm",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer.weights_proj": "indexer.weights_proj",
    **{f"compressor.{name}": f"compressor.{other}" for name, other in _COMPRESSOR_NAMES.items()},
    **{
        f"compressor.indexer.{name}": f"indexer.compressor.{other}"
        for name, other in _COMPRESSOR_NAMES.items()
    },
}
MARKS = ("wo_a.", "o_a_proj.")  # only this model's layers have them


@dataclass(frozen=True, eq=False, kw_only=True)
class V4Weights:
    """Matrices are [out, in] in the activations' type, and the rest is fp32. All are copies."""

    w_dq: torch.Tensor
    gamma_cq: torch.Tensor
    w_uq: torch.Tensor
    w_kv: torch.Tensor
    gamma_kv: torch.Tensor
    sinks: torch.Tensor
    w_groups: torch.Tensor  # [groups, output rank, a group's heads · 512]
    w_o: torch.Tensor
    eps: float
    compressor: Compressor | None
    indexer: Indexer | None

    @classmethod
    def of(cls, tensors: "V4Tensors", kind: V4Kind, eps: float, rank: int, ranks: int) -> Self:
        def own(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
            return tensor.chunk(ranks, dim)[rank].clone(memory_format=torch.contiguous_format)

        group_ranks = kind.groups * kind.output_rank
        w_groups = tensors.matrix("o_a_proj", group_ranks, kind.heads // kind.groups * LATENT)
        weights = cls(
            w_dq=tensors.matrix("q_a_proj", kind.rank, kind.hidden),
            gamma_cq=tensors.gamma("q_a_norm", kind.rank),
            w_uq=own(tensors.matrix("q_b_proj", kind.heads * LATENT, kind.rank)),
            w_kv=tensors.matrix("kv_proj", LATENT, kind.hidden),
            gamma_kv=tensors.gamma("kv_norm", LATENT),
            sinks=own(tensors.plain("sinks", kind.heads)),
            w_groups=own(w_groups.unflatten(0, (kind.groups, -1))),
            w_o=own(tensors.matrix("o_b_proj", kind.hidden, group_ranks), dim=1),
            eps=eps,
            compressor=_compressor(tensors, "compressor", kind, LATENT, eps)
            if kind.ratio
            else None,
            indexer=_indexer(tensors, kind, eps),
        )
        tensors.check_all_read(kind)
        return weights

    @property
    def dtype(self) -> torch.dtype:
        return self.w_dq.dtype

    @property
    def device(self) -> torch.device:
        return self.w_dq.device

    def to(self, device: torch.device) -> Self:
        return _moved(self, device)


@dataclass(frozen=True, eq=False)
class V4Tensors(LayerTensors):
    """Takes transformers' names, and reads the tensors by those that the checkpoint has."""

    _read: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(
        cls,
        tensors: Mapping[str, torch.Tensor],
        prefix: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        def renamed(name: str) -> str:
            if name == "norm.weight":  # as transformers saves it
                return "kv_norm.weight"
            module, _, part = name.rpartition(".")
            return f"{module}.weight_scale_inv" if part == "scale" else name

        return cls({renamed(name): each for name, each in tensors.items()}, prefix, dtype, device)

    def matrix(self, module: str, outputs: int, inputs: int) -> torch.Tensor:
        weight = self._matrix(self._use(module), outputs, inputs).widened(self.dtype).weight
        return weight.T.clone(memory_format=torch.contiguous_format)

    def gamma(self, module: str, width: int) -> torch.Tensor:
        return self._weight(self._use(module), FLOATS, width).to(torch.float32, copy=True)

    def plain(self, name: str, *shape: int) -> torch.Tensor:
        name = self._use(name)
        if name not in self.tensors:
            raise ValueError(f"{self.prefix}{name} is missing; by the config it is {list(shape)}")
        check_tensor(self.prefix + name, self.tensors[name], FLOATS, shape)
        return self.tensors[name].detach().to(self.device, torch.float32, copy=True)

    def check_all_read(self, kind: V4Kind) -> None:
        """A tensor that nothing reads means that the layer computes more, or is of another kind."""
        for name in sorted(self.tensors):
            if name not in self._read and name.rpartition(".")[0] not in self._read:
                raise ValueError(
                    f"{self.prefix}{name} is no part of this layer, "
                    f"whose compression ratio by the config is {kind.ratio}"
                )

    def _use(self, name: str) -> str:
        """Returns the checkpoint's name, and notes that it was read."""
        if any(each.startswith(("wq_a.", "wo_a.")) for each in self.tensors):
            name = _PUBLISHED_NAMES[name]
        self._read.add(name)
        return name


def _compressor(
    tensors: V4Tensors, module: str, kind: V4Kind, width: int, eps: float
) -> Compressor:
    channels = width * (2 if kind.overlaps else 1)
    values = tensors.matrix(f"{module}.kv_proj", channels, kind.hidden)
    gates = tensors.matrix(f"{module}.gate_proj", channels, kind.hidden)
    return Compressor(
        weight=torch.cat((values, gates)),
        bias=tensors.plain(f"{module}.position_bias", kind.ratio, channels),
        gamma=tensors.gamma(f"{module}.kv_norm", width),
        eps=eps,
    )


def _indexer(tensors: V4Tensors, kind: V4Kind, eps: float) -> Indexer | None:
    if kind.topk is None or kind.index_heads is None:
        return None
    module = "compressor.indexer"
    return Indexer(
        compressor=_compressor(tensors, module, kind, INDEX_CHANNELS, eps),
        w_q=tensors.matrix(f"{module}.q_b_proj", kind.index_heads * INDEX_CHANNELS, kind.rank),
        w_w=tensors.matrix(f"{module}.scorer.weights_proj", kind.index_heads, kind.hidden),
        topk=kind.topk,
    )


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, V4Weights | Compressor | Indexer):
        fields = {name: _moved(each, device) for name, each in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value.to(device) if isinstance(value, torch.Tensor) else value
