"""`cute-kernels build`: runs a layer's calls on meta tensors, and compiles what they rehearse."""

import argparse
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cute_kernels.bench.calls import Batch, Recipe
from cute_kernels.bench.inputs import KV_SCALES, WEIGHTS, Inputs
from cute_kernels.bench.layers import KV_CACHES, Layer, MlaLayer, engine_recipes
from cute_kernels.bench.machine import SM_COUNTS
from cute_kernels.cli.models import PRESETS, layers_of
from cute_kernels.cli.options import Refused, positive
from cute_kernels.formats import DEFAULT_FORMAT, DEFAULT_INDEX_FORMAT, FORMATS, INDEX_FORMATS
from cute_kernels.runtime import cache
from cute_kernels.runtime.executor import Rehearsal, intercepting
from cute_kernels.runtime.launch import Kernel
from cute_kernels.runtime.target import ARCHITECTURES, Target, find_gpu, target_of

# An operator rehearses its kernels for other sizes, so these only have to be one call of each form.
BATCHES = (Batch(2), Batch(2, ragged=True))
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help=f"a Hugging Face config.json, its folder, or one of {', '.join(PRESETS)}")
    add("--tp", type=positive, default=1, help="ranks that share the heads (default: 1)")
    add(
        "--cache",
        choices=sorted({*FORMATS, *KV_CACHES}),
        help=f"default: {DEFAULT_FORMAT} for MLA, otherwise fp8",
    )
    add(
        "--extra-cache",
        choices=FORMATS,
        help="of DeepSeek-V4's compressed rows (default: the model's)",
    )
    add("--index-cache", choices=INDEX_FORMATS, help=f"default: {DEFAULT_INDEX_FORMAT}")
    add("--page-size", type=positive, help="default: 64 for MLA, otherwise 16")
    add("--extra-page-size", type=positive, help="of those compressed rows (default: --page-size)")
    add("--dtype", choices=list(_DTYPES)[:2], help="of the activations (default: the model's)")
    add("--weights", choices=WEIGHTS, help="of the attention's projections (default: the model's)")
    add("--rope-dtype", choices=_DTYPES, help="of cos and sin (default: float32)")
    add(
        "--kv-scales",
        choices=KV_SCALES,
        help="of a grouped-query cache (default: tensor, of one fp32 element)",
    )
    add(
        "--fp8-query",
        action="store_true",
        default=None,
        help="queries are e4m3; needs --cache fp8, or nvfp4",
    )
    add(
        "--gate",
        action="store_true",
        default=None,
        help="MLA's output has a gate (default: the model's)",
    )
    add("--arch", choices=ARCHITECTURES.values(), help="default: this machine's GPU, or sm_100a")
    add(
        "--sms",
        type=positive,
        help="the GPU's SM count (default: this machine's, or each that `info` lists)",
    )


def run(options: argparse.Namespace) -> int:
    caches = ("cache", "extra_cache", "index_cache", "page_size", "extra_page_size", "kv_scales")
    fields = {name: getattr(options, name) for name in (*caches, "weights", "fp8_query", "gate")}
    fields |= {name: _DTYPES.get(getattr(options, name)) for name in ("dtype", "rope_dtype")}
    try:
        layers = layers_of(options.model, options.tp, **fields)
        build(layers, targets_for(options.arch, options.sms))
    except (ValueError, TypeError, OSError) as error:
        raise Refused(error) from error
    return 0


def targets_for(arch: str | None, sms: int | None) -> list[Target]:
    if arch is None and (gpu := find_gpu()):
        return [Target(target_of(gpu).arch, sms or target_of(gpu).sms)]
    arch = arch or "sm_100a"
    return [Target(arch, count) for count in ([sms] if sms else SM_COUNTS[arch])]


class Job(NamedTuple):
    kernel: Kernel
    signature: Mapping[str, Any]
    arch: str


def jobs_of(
    recipes: Iterable[Recipe], targets: Iterable[Target], batches: Iterable[Batch] = BATCHES
) -> dict[str, Job]:
    """Returns the kernels that the calls need, by the names of their entries in the cache."""
    calls = [recipe(Inputs("meta"), batch) for recipe in recipes for batch in batches]
    found = {}
    for target in targets:

        def note(kernel: Kernel, signature: Mapping[str, Any], arch: str = target.arch) -> None:
            found[kernel, repr(signature), arch] = Job(kernel, signature, arch)

        with intercepting(Rehearsal(target, note), "meta"):
            for call in calls:
                call()
    return {cache.entry_name(*job): job for job in found.values()}


def jobs_of_model(layers: Mapping[str, Layer], targets: Sequence[Target]) -> dict[str, Job]:
    """Every layer is tried before any kernel is compiled."""
    jobs: dict[str, Job] = {}
    for name, layer in layers.items():
        try:
            recipes = [*layer.recipes(), *engine_recipes(layer), *_on_other_scales(layer)]
            jobs |= jobs_of(recipes, targets)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} cannot be built: {error}") from error
    return jobs


def _on_other_scales(layer: Layer) -> list[Recipe]:
    """Only a checkpoint's values tell whether its block scales are powers of two."""
    if not isinstance(layer, MlaLayer) or layer.mla_prolog not in layer.recipes():
        return []
    other = dataclasses.replace(layer, any_scale=not layer.any_scale)
    return [other.mla_prolog, other.mla_output]


def build(layers: Mapping[str, Layer], targets: Sequence[Target]) -> None:
    """Raises OSError if the cache cannot be written, where a call would go on without it."""
    folder = cache.cache_folder()
    jobs = jobs_of_model(layers, targets)
    print(
        f"{len(jobs)} kernels for",
        *(f"{name}: {layer}" for name, layer in layers.items()),
        sep="\n  ",
        flush=True,
    )
    compiled = 0
    for done, (name, job) in enumerate(jobs.items(), 1):
        print(f"[{done:{len(str(len(jobs)))}}/{len(jobs)}] {name} ", end="", flush=True)
        was_there = cache.Binary(folder / name).is_intact()
        start = time.monotonic()
        cache.build_in(folder, name, job.kernel, job.signature, job.arch)
        if not was_there:
            compiled += 1
        print("cached" if was_there else f"{time.monotonic() - start:.1f} s", flush=True)
    print(f"Compiled {compiled}, and found {len(jobs) - compiled}, in {folder}")
