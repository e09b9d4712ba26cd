"""Reads one attention layer from a Hugging Face safetensors checkpoint, and no other tensor."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cute_kernels.models import read_json

INDEX = "model.safetensors.index.json"
_MARKS = ("kv_a_proj_with_mqa.",)  # only MLA layers have it


def read_config(path: str | os.PathLike) -> dict[str, Any]:
    """The config.json in a checkpoint's folder, or beside its file."""
    path = _existing(path)
    return read_json((path if path.is_dir() else path.parent) / "config.json")


def read_layer(
    path: str | os.PathLike, layer: int | str, marks: tuple[str, ...] = _MARKS
) -> tuple[str, dict[str, torch.Tensor]]:
    """Returns the layer's prefix, and its tensors by the rest of their names.

    A layer is known by a module named as one of `marks`. Only the shards that hold it need exist.
    """
    files = _files_by_name(_existing(path))
    prefixes = sorted({name.partition(mark)[0] for name in files for mark in marks if mark in name})
    if isinstance(layer, str):
        found = [prefix for prefix in prefixes if prefix.rstrip(".") == layer.rstrip(".")]
    else:
        found = [prefix for prefix in prefixes if re.search(rf"(^|\.)layers\.{layer}\.", prefix)]
    if not prefixes:
        raise ValueError(f"{path} has no MLA layer {layer!r}; no tensor is named {marks[0]}weight")
    if not found:
        raise ValueError(
            f"{path} has no MLA layer {layer!r}; it has {len(prefixes)}, such as {prefixes[0]!r}"
        )
    if len(found) > 1:
        raise ValueError(
            f"{path} has several MLA layers numbered {layer}; pass one of {found} as the layer"
        )

    (prefix,) = found
    tensors = {}
    for name, file in files.items():
        if name.startswith(prefix):
            with _opened(file) as shard:
                tensors[name.removeprefix(prefix)] = shard.get_tensor(name)
    return prefix, tensors


def _existing(path: str | os.PathLike) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist; it must be a local folder or file, not a name on a model hub"
        )
    return path


def _files_by_name(path: Path) -> dict[str, Path]:
    """Returns the file that holds each tensor: by the index, or else by opening every file."""
    if (path / INDEX).exists():
        path = path / INDEX
    if path.suffix == ".json" and path.is_file():
        shards = read_json(path).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
            raise ValueError(f"{path} has no weight_map from tensor names to file names")
        return {name: path.parent / file for name, file in shards.items()}

    files: dict[str, Path] = {}
    for file in sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]:
        with _opened(file) as shard:
            for name in shard.keys():  # noqa: SIM118 (it is no dict)
                if files.setdefault(name, file) != file:
                    raise ValueError(
                        f"{name} is in both {files[name]} and {file}, "
                        f"and no {INDEX} says which to use"
                    )
    if not files:
        raise FileNotFoundError(
            f"{path} has no tensors in .safetensors files; pickled checkpoints are not read"
        )
    return files


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors  # noqa: PLC0415 (optional, and only checkpoints need it)

    try:
        with safetensors.safe_open(file, "pt") as shard:
            yield shard
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} cannot be read: {error}. Is it a whole download, and no Git LFS pointer?"
        ) from error
