"""An operator's arguments as `torch.ops` takes them: only tensors and plain values.

Each argument's annotation gives it one or more parameters of the schema. `split` turns its value
into theirs, and `join` turns them back.

A weights object `w` becomes `w_<field>` for each field. A value that is a tensor or a number
becomes `<name>` and `<name>_number`. An `MlaCache` becomes the arguments of `MlaCache.wrap`, or of
its constructor if it has no pool.
"""

import dataclasses
import inspect
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import torch

from cute_kernels.formats import FORMATS, PLAIN_FORMAT
from cute_kernels.ops import checks
from cute_kernels.ops.mla.cache import MlaCache
from cute_kernels.ops.weights import PackedWeights
from cute_kernels.reference.linear import SCALE_ROWS
from cute_kernels.reference.masks import Window

REQUIRED = inspect.Parameter.empty
_TYPES = {
    torch.Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


@dataclass(frozen=True)
class SchemaParameter:
    name: str
    type: str
    default: Any = REQUIRED
    holds_results: bool = True  # whether it is written when its argument is
    comes_last: bool = False  # so as not to move the others, which callers may pass by position


def in_declared_order(parameters: Sequence[SchemaParameter]) -> list[SchemaParameter]:
    """A schema's required parameters must come before those that have defaults."""
    return sorted(parameters, key=lambda each: (each.default is not REQUIRED, each.comes_last))


def signature(parameters: Sequence[SchemaParameter], written: Collection[str], results: int) -> str:
    """Returns a schema without its name, such as "(Tensor x, Tensor(a1!) out) -> (Tensor)"."""
    declarations = []
    for index, parameter in enumerate(parameters):
        declaration = parameter.type
        if parameter.name in written:
            declaration = declaration.replace("Tensor", f"Tensor(a{index}!)")
        declaration += f" {parameter.name}"
        if isinstance(parameter.default, str):
            declaration += f'="{parameter.default}"'
        elif parameter.default is not REQUIRED:
            declaration += f"={parameter.default}"
        declarations.append(declaration)
    returned = ", ".join("Tensor" for _ in range(results))
    return f"({', '.join(declarations)}) -> ({returned})"


class PlainArgument:
    """A tensor or a plain value, which is one parameter."""

    def __init__(self, name: str, types: set[type], default: Any) -> None:
        (kind,) = types - {NoneType}
        declared_type = f"{_TYPES[kind]}?" if NoneType in types else _TYPES[kind]
        # Inductor passes an operator's keywords beside a `kernel` of its own.
        declared_name = "kernel_name" if name == "kernel" else name
        self.name = name
        self.parameters = [SchemaParameter(declared_name, declared_type, default)]

    def split(self, value: Any) -> list[Any]:
        """Returns the value of each parameter."""
        return [value]

    def join(self, flat: Mapping[str, Any], is_fake: bool) -> Any:
        """Returns the argument, from the values of all parameters by name."""
        return flat[self.parameters[0].name]


class _TensorOrNumberArgument(PlainArgument):
    def __init__(self, name: str, default: float | None) -> None:
        self.name = name
        self.parameters = [
            SchemaParameter(name, "Tensor?", None),
            SchemaParameter(f"{name}_number", "float?", None if default is REQUIRED else default),
        ]

    def split(self, value: Any) -> list[Any]:
        return [value, None] if isinstance(value, torch.Tensor) else [None, value]

    def join(self, flat: Mapping[str, Any], is_fake: bool) -> Any:
        return flat[f"{self.name}_number"] if flat[self.name] is None else flat[self.name]


class _WindowArgument(PlainArgument):
    """An int stays as it is. A pair becomes `<name>_left` and `<name>_right`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parameters = [
            SchemaParameter(name, "SymInt?", None),
            SchemaParameter(f"{name}_left", "SymInt?", None, comes_last=True),
            SchemaParameter(f"{name}_right", "SymInt?", None, comes_last=True),
        ]

    def split(self, value: Any) -> list[Any]:
        if isinstance(value, tuple) and len(value) == 2:
            return [None, *value]
        return [value, None, None]

    def join(self, flat: Mapping[str, Any], is_fake: bool) -> Any:
        left = flat[f"{self.name}_left"]
        right = flat[f"{self.name}_right"]
        if left is None and right is None:
            return flat[self.name]
        if flat[self.name] is not None:
            raise ValueError(
                f"{self.name} was given with {self.name}_left or {self.name}_right; pass one form"
            )
        return left, right


class _WeightsArgument(PlainArgument):
    def __init__(self, name: str, kind: type) -> None:
        hints = typing.get_type_hints(kind)
        self.name = name
        self.kind = kind
        self.fields = {
            each.name: argument(f"{name}_{each.name}", hints[each.name])
            for each in dataclasses.fields(kind)
        }
        if "scale_rows" in self.fields:  # only wrapped weights have another value
            optional = SchemaParameter(f"{name}_scale_rows", "SymInt", SCALE_ROWS, comes_last=True)
            self.fields["scale_rows"].parameters = [optional]
        if "has_ue8m0_scales" in self.fields:  # without it, any scales are still read rightly
            optional = SchemaParameter(f"{name}_has_ue8m0_scales", "bool", False, comes_last=True)
            self.fields["has_ue8m0_scales"].parameters = [optional]
        self.parameters = [each for field in self.fields.values() for each in field.parameters]

    def split(self, value: Any) -> list[Any]:
        checks.check_instance(self.name, value, self.kind)
        values = []
        for name, field in self.fields.items():
            values += field.split(getattr(value, name))
        return values

    def join(self, flat: Mapping[str, Any], is_fake: bool) -> Any:
        fields = {name: field.join(flat, is_fake) for name, field in self.fields.items()}
        if not is_fake and not issubclass(self.kind, PackedWeights):
            return self.kind(**fields)
        # Skip the constructor: it would compare a fake's sizes, or wait for the GPU in every call.
        weights: Any = object.__new__(self.kind)
        vars(weights).update(fields)
        return weights


class _CacheArgument(PlainArgument):
    """The compiler gets the pool itself, as it cannot write through views of several dtypes."""

    def __init__(self, name: str, is_optional: bool) -> None:
        self.name = name
        self.is_optional = is_optional
        self.parameters = [
            SchemaParameter(f"{name}_pool", "Tensor?", None),
            SchemaParameter(f"{name}_latent", "Tensor?", None),
            SchemaParameter(f"{name}_rope", "Tensor?", None),
            SchemaParameter(f"{name}_token_scales", "Tensor?", None),
            SchemaParameter(f"{name}_scale", "Tensor?", None, holds_results=False),
            SchemaParameter(f"{name}_rope_scale", "Tensor?", None, holds_results=False),
            SchemaParameter(f"{name}_format", "str", PLAIN_FORMAT),
            SchemaParameter(f"{name}_layout", "str", "PA_BSND"),
            SchemaParameter(f"{name}_scale_rule", "str", "pow2"),
        ]

    def split(self, value: Any) -> list[Any]:
        if value is None and self.is_optional:
            return [parameter.default for parameter in self.parameters]
        checks.check_instance(self.name, value, MlaCache)
        has_pool = value.pool is not None
        scales_are_in_pool = has_pool and FORMATS[value.format].has_scales
        return [
            value.pool,
            None if has_pool else value.latent,
            None if has_pool else value.rope,
            None if scales_are_in_pool else value.token_scales,
            value.scale if value.token_scales is None else None,
            None if value.row.has_one_scale else value.rope_scale,
            value.format,
            value.layout,
            value.scale_rule,
        ]

    def join(self, flat: Mapping[str, Any], is_fake: bool) -> Any:
        if is_fake:
            return None  # no result's shape depends on it

        def given(part: str) -> Any:
            return flat[f"{self.name}_{part}"]

        if self.is_optional and given("pool") is None and given("latent") is None:
            return None
        scale = given("scale") if given("token_scales") is None else given("token_scales")
        options = {
            "rope_scale": given("rope_scale"),
            "layout": given("layout"),
            "scale_rule": given("scale_rule"),
        }
        if given("pool") is None:
            return MlaCache(given("latent"), given("rope"), scale, **options)
        return MlaCache._from_pool(given("pool"), given("format"), scale, **options)


def argument(name: str, annotation: Any, default: Any = REQUIRED) -> PlainArgument:
    """Returns how an argument with this annotation is passed."""
    if annotation == Window:
        return _WindowArgument(name)
    if annotation in (MlaCache, MlaCache | None):
        return _CacheArgument(name, is_optional=annotation is not MlaCache)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _WeightsArgument(name, annotation)
    types = set(typing.get_args(annotation)) or {annotation}
    if types >= {torch.Tensor, float}:
        return _TensorOrNumberArgument(name, default)
    return PlainArgument(name, types, default)
