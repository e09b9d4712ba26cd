"""Imports point down: from the command line to the operators, to a back end, to what the back ends share."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARY = [*(ROOT / "cute_kernels").rglob("*.py"), *(ROOT / "pipelines").rglob("*.py")]
USERS = ("cli", "bench", "plugins", "nn", "compat", "models")
BACK_ENDS = ("kernels.sm100", "kernels.warp_mma", "kernels.simt")
MAY_NOT_IMPORT = {
    "cute_kernels/plugins": ("cli", "kernels", "pipelines"),
    "cute_kernels/plugins/sglang": ("plugins.vllm",),
    "cute_kernels/plugins/vllm": ("plugins.sglang",),
    "cute_kernels/nn": ("cli", "plugins"),
    "cute_kernels/compat": ("cli", "plugins"),
    "cute_kernels/models": ("cli", "bench", "plugins", "nn", "compat", "ops", "kernels", "runtime", "pipelines"),
    "cute_kernels/ops": (*USERS, *BACK_ENDS, "kernels.common", "kernels.prepare"),
    "cute_kernels/kernels/sm100": (*USERS, "ops", "kernels.warp_mma", "pipelines.fragments"),
    "cute_kernels/kernels/warp_mma": (*USERS, "ops", "kernels.sm100", "pipelines.sm100"),
    "cute_kernels/kernels/simt": (*USERS, "ops", "kernels.sm100", "kernels.warp_mma", "pipelines.sm100"),
    "cute_kernels/kernels/common": (*USERS, "ops", *BACK_ENDS, "pipelines.sm100", "pipelines.fragments"),
    "cute_kernels/runtime": (*USERS, "ops", "kernels"),
    "cute_kernels/reference": (*USERS, "ops", "kernels", "runtime", "pipelines"),
    "pipelines": (*USERS, "ops", "kernels", "runtime", "reference"),
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offenders(files, prefixes):
    found = [(str(file), name) for file in files for name in imported(file)]
    assert found
    return [(file, name) for file, name in found if f"{name}.".startswith(tuple(f"{each}." for each in prefixes))]


def module_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(("cute_kernels", *(part for part in parts if part not in ("cute_kernels", "__init__"))))


@pytest.mark.parametrize("folder", MAY_NOT_IMPORT)
def test_a_layer_imports_nothing_from_above_or_beside_it(folder):
    forbidden = [f"cute_kernels.{name}" for name in MAY_NOT_IMPORT[folder]]
    assert not offenders((ROOT / folder).rglob("*.py"), forbidden)


def test_no_imports_form_a_circle():
    modules = {module_of(file): file for file in LIBRARY}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported(file)}
        for module, file in modules.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("cute_kernels.formats") < order.index("cute_kernels.kernels.prepare")


def test_the_formats_import_nothing_of_the_library():
    assert not offenders([ROOT / "cute_kernels/formats.py"], ["cute_kernels", "cutlass"])


def test_no_operator_or_kernel_names_a_format_that_has_scales_in_its_rows():
    folders = ("ops", "kernels", "runtime", "reference", "nn")
    files = [file for folder in folders for file in (ROOT / "cute_kernels" / folder).rglob("*.py")]
    assert files and not [file for file in files if "fp8_ds_mla" in file.read_text()]


def test_the_shared_pipelines_know_no_tcgen05():
    assert not offenders((ROOT / "pipelines").glob("*.py"), ["cute_kernels.pipelines.sm100", "cutlass.cute.nvgpu"])


def test_configs_are_read_without_transformers():
    assert not offenders((ROOT / "cute_kernels/models").glob("*.py"), ["transformers"])


def test_the_library_imports_nothing_that_the_wheel_lacks():
    assert not offenders(LIBRARY, ["pipelines", "ptxcheck", "scripts", "tests", "examples"])
