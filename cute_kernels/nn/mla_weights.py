"""A DeepSeek layer's named tensors → checked, cut to one rank's heads, and packed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from cute_kernels.formats import INDEX_CHANNELS, LATENT, ROPE
from cute_kernels.models import IndexerKind, MlaKind
from cute_kernels.ops.checks import FLOATS, check_tensor
from cute_kernels.ops.indexer.weights import IndexWeights
from cute_kernels.ops.mla.output import MlaOutputWeights
from cute_kernels.ops.mla.prolog_weights import MlaPrologWeights
from cute_kernels.ops.weights import BYTES
from cute_kernels.reference.linear import BLOCK
from cute_kernels.runtime.memory import has_own_dispatch

_NORM_EPS = 1e-6  # of both low-rank norms in transformers, whatever rms_norm_eps says
_SCALES = ("weight_scale_inv", "weight_scale")  # DeepSeek's and compressed-tensors'; both multiply
_UNUSED = ("input_scale", "activation_scale")  # of activations, which the kernels compute instead
# The indexer is packed apart, the frequencies follow from the config, and a cache has its own
# scales.
_NOT_NEEDED = re.compile(
    r"indexer.*|rotary_emb\.inv_freq|(.*\.)?(q|k|v|kv|prob)_(scale|zero_point)"
)
_SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu)
_HUGE = 2.0**40  # a gamma that, with its square as eps, makes an RMS norm the identity


@dataclass(frozen=True, eq=False)
class _Matrix:
    name: str
    weight: torch.Tensor  # [in, out]
    scale: torch.Tensor | None = None  # [out], or [in / 128, out / 128]

    def select(self, dim: int, index: torch.Tensor) -> "_Matrix":
        """Returns the matrix of some input (`dim` 0) or output channels, with their scales."""
        index = index.to(self.weight.device)
        scale = self.scale
        if scale is not None and scale.ndim == 1:
            scale = scale[index] if dim == 1 else scale
        elif scale is not None:
            blocks = index[::BLOCK] // BLOCK
            if not torch.equal(index // BLOCK, blocks.repeat_interleave(BLOCK)[: len(index)]):
                raise ValueError(
                    f"{self.name} has a scale for each {BLOCK} channels, and this rank's "
                    f"{len(index)} do not start on such a block; shard the heads over fewer ranks"
                )
            scale = scale.index_select(dim, blocks)
        # The transposes keep the input channels innermost, as they are stored and packed.
        return _Matrix(self.name, self.weight.T.index_select(1 - dim, index).T, scale)

    def widened(self, dtype: torch.dtype) -> "_Matrix":
        """Returns the matrix dequantised to `dtype`."""
        if self.scale is None:
            return self
        scale = self.scale
        if scale.ndim == 2:
            rows, columns = self.weight.shape
            scale = scale.repeat_interleave(BLOCK, 0)[:rows]
            scale = scale.repeat_interleave(BLOCK, 1)[:, :columns]
        return _Matrix(self.name, (self.weight.float() * scale).to(dtype))

    @property
    def kind(self) -> tuple[torch.dtype, int | None]:
        """What two matrices must share to be joined."""
        return self.weight.dtype, None if self.scale is None else self.scale.ndim


@dataclass(frozen=True, eq=False)
class LayerTensors:
    tensors: Mapping[str, torch.Tensor]  # by their names in a `DeepseekV3Attention`
    prefix: str  # what errors put before those names
    dtype: torch.dtype
    device: torch.device

    def pack(
        self, config: MlaKind, heads: range, interleaved: bool = True
    ) -> tuple[MlaPrologWeights, MlaOutputWeights]:
        """Returns the weights of these heads, for `mla_prolog` and for `mla_output`."""

        def channels(width: int) -> torch.Tensor:
            """Returns the heads' channels [heads, width], in a matrix with `width` a head."""
            return torch.arange(heads.start * width, heads.stop * width).view(len(heads), width)

        self._check_names(config)
        hidden = config.hidden
        query_width = config.nope + ROPE
        kv_down = self._matrix("kv_a_proj_with_mqa", LATENT + ROPE, hidden)
        if config.rank is None:
            # The prolog always has two products and a norm, so one product and the norm do nothing.
            q_up = self._matrix("q_proj", config.heads * query_width, hidden)
            q_down = _identity(kv_down)
            gamma = torch.full((hidden,), _HUGE, device=self.device)
            eps = _HUGE**2
        else:
            q_down = self._matrix("q_a_proj", config.rank, hidden)
            q_up = self._matrix("q_b_proj", config.heads * query_width, config.rank)
            gamma = self._weight("q_a_layernorm", FLOATS, config.rank)
            eps = _NORM_EPS
        if q_down.kind != kv_down.kind:  # they are one product in the kernel
            q_down = q_down.widened(self.dtype)
            kv_down = kv_down.widened(self.dtype)
        q_up = q_up.select(1, _paired(channels(query_width), interleaved).flatten())
        kv_down = kv_down.select(1, _paired(torch.arange(LATENT + ROPE), interleaved))

        kv_up = self._matrix("kv_b_proj", config.heads * (config.nope + config.value), LATENT)
        by_head = kv_up.widened(self.dtype).weight.T.unflatten(0, (config.heads, -1))
        w_uk = by_head[heads.start : heads.stop, : config.nope]
        w_uv = by_head[heads.start : heads.stop, config.nope :].mT
        out = self._matrix("o_proj", hidden, config.heads * config.value)
        out = out.select(0, channels(config.value).flatten())

        prolog = MlaPrologWeights.pack(
            w_dq=q_down.weight,
            w_uq_qr=q_up.weight,
            w_uk=w_uk,
            w_dkv_kr=kv_down.weight,
            gamma_cq=gamma,
            gamma_ckv=self._weight("kv_a_layernorm", FLOATS, LATENT),
            eps_cq=eps,
            eps_ckv=_NORM_EPS,
            dequant_scale_w_dq=q_down.scale,
            dequant_scale_w_uq_qr=q_up.scale,
            dequant_scale_w_dkv_kr=kv_down.scale,
        )
        return prolog, MlaOutputWeights.pack(w_uv, out.weight, dequant_scale_w_o=out.scale)

    def pack_indexer(self, config: MlaKind, kind: IndexerKind) -> IndexWeights | None:
        """Returns the weights of `index_prolog`, or None if the layer has no indexer."""
        if config.rank is None or not any(name.startswith("indexer.") for name in self.tensors):
            return None
        query = self._matrix("indexer.wq_b", kind.heads * INDEX_CHANNELS, config.rank)
        # These two are one product in the kernel, and the second is never quantised.
        key = self._matrix("indexer.wk", INDEX_CHANNELS, config.hidden)
        weights = self._matrix("indexer.weights_proj", kind.heads, config.hidden)
        norm = {}
        for part, name in (("gamma", "indexer.k_norm.weight"), ("beta", "indexer.k_norm.bias")):
            if name not in self.tensors:
                raise ValueError(f"{self.prefix}{name} is missing; the indexer has a LayerNorm")
            check_tensor(self.prefix + name, self.tensors[name], FLOATS, (INDEX_CHANNELS,))
            norm[part] = self.tensors[name].detach().to(self.device)
        return IndexWeights.pack(
            w_q=query.weight,
            w_k=key.widened(self.dtype).weight,
            w_w=weights.widened(self.dtype).weight,
            gamma=norm["gamma"],
            beta=norm["beta"],
            interleaved=kind.interleaved,
            dequant_scale_w_q=query.scale,
        )

    def _check_names(self, config: MlaKind) -> None:
        """A tensor that nothing reads, such as a gate's, means that the layer computes more."""
        query = ("q_proj",) if config.rank is None else ("q_a_proj", "q_a_layernorm", "q_b_proj")
        modules = (*query, "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj")
        for name in sorted(self.tensors):
            if name.partition(".")[0] not in modules and not _NOT_NEEDED.fullmatch(name):
                raise ValueError(
                    f"{self.prefix}{name} is no part of the attention that MlaAttention computes, "
                    f"whose modules by the config are {', '.join(modules)}"
                )

    def _weight(self, module: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> torch.Tensor:
        parts = {
            name.removeprefix(f"{module}.")
            for name in self.tensors
            if name.startswith(f"{module}.")
        }
        if others := sorted(parts - {"weight", *_SCALES, *_UNUSED}):
            raise ValueError(
                f"{self.prefix}{module} has {', '.join(others)}; "
                "it must be a plain, e4m3 or symmetric int8 weight, with no bias or adapter"
            )
        if "weight" not in parts:
            raise ValueError(
                f"{self.prefix}{module}.weight is missing; by the config it is {list(shape)}"
            )
        weight = self.tensors[f"{module}.weight"]
        check_tensor(f"{self.prefix}{module}.weight", weight, dtypes, shape)
        if has_own_dispatch(type(weight)):
            raise TypeError(
                f"{self.prefix}{module}.weight is a {type(weight).__name__}; "
                "it must be a plain tensor, neither sharded nor wrapped"
            )
        if weight.is_meta:
            raise ValueError(
                f"{self.prefix}{module}.weight is on the meta device; it must be loaded"
            )
        return weight.detach().to(self.device)

    def _matrix(self, module: str, outputs: int, inputs: int) -> _Matrix:
        name = f"{self.prefix}{module}.weight"
        weight = self._weight(module, (*FLOATS, *BYTES), outputs, inputs).T
        is_quantised = weight.dtype in BYTES
        given = [f"{module}.{scale}" for scale in _SCALES if f"{module}.{scale}" in self.tensors]
        if len(given) != (1 if is_quantised else 0):
            wanted = f"one of {' and '.join(_SCALES)}" if is_quantised else "no scale"
            raise ValueError(
                f"{name} is {weight.dtype} and has {' and '.join(given) or 'no scale'}; "
                f"it needs {wanted}"
            )
        if not is_quantised:
            return _Matrix(name, weight.to(self.dtype))

        (scale_name,) = given
        check_tensor(self.prefix + scale_name, self.tensors[scale_name], _SCALE_TYPES, (...,))
        scale = self.tensors[scale_name].detach().to(self.device, torch.float32)
        if scale.numel() == 1 or scale.shape in ((outputs,), (outputs, 1)):
            return _Matrix(name, weight, scale.flatten().expand(outputs))
        blocks = _blocks(outputs, inputs)
        if scale.shape != blocks:
            raise ValueError(
                f"{self.prefix}{scale_name} has shape {list(scale.shape)}; it must be "
                f"{list(blocks)} for blocks of {BLOCK}×{BLOCK}, [{outputs}, 1], or one number"
            )
        matrix = _Matrix(name, weight, scale.T)
        # Only the e4m3 kernels take blocks.
        return matrix.widened(self.dtype) if weight.dtype is torch.int8 else matrix


def _blocks(*sizes: int) -> tuple[int, ...]:
    return tuple(math.ceil(size / BLOCK) for size in sizes)


def _identity(like: _Matrix) -> _Matrix:
    """Returns an identity for the inputs of `like`, of the same `kind`."""
    size = len(like.weight)
    weight = torch.eye(size, device=like.weight.device).to(like.weight.dtype)
    if like.scale is None:
        return _Matrix("identity", weight)
    scale_shape = _blocks(size, size) if like.scale.ndim == 2 else (size,)
    return _Matrix("identity", weight, like.scale.new_ones(scale_shape))


def _paired(channels: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Reorder the last, rotary channels into pairs side by side, as the prolog takes them."""
    rope = channels[..., -ROPE:]
    if not interleaved:
        rope = rope.unflatten(-1, (2, -1)).mT.flatten(-2)
    return torch.cat((channels[..., :-ROPE], rope), -1)
