"""The examples launch the kernels that they are about, and print what those should give."""

import re

import pytest

from tests.kernels.cases import also
from tests.kernels.test_index_prolog import SHARED_PROLOG
from tests.project.test_examples import run_example

V4_STEP = ["append_mla", "append_mla", "index_scores", "select_keys", "mla_decode"]
# The kernels of a B200, merges aside, and the figures that are printed, each with its range.
EXAMPLES = {
    "attention": (["append_kv", "attention_decode", "attention_prefill"], {r"reference by (\S+)": (0, 1e-2)}),
    "mla_prolog": (["mla_prolog_down", "mla_prolog_up"], {r"an RMS of (\S+)": (0.99, 1.01)}),
    "mla_output": (["linear"] * 4, {r"result by (\d+)%": (1, 1)}),
    "output_gate": (["linear"] * 2, {r"result by (\S+)%": (0.1, 0.4)}),
    "append_mla": (["append_mla"] * 4, {r"fp8_ds_mla: .* (\d+)%": (3, 3), r"int8: .* (\d+)%": (1, 1)}),
    "sparse_mla": (["append_mla", "mla_decode", "mla_decode"], {r"result to (\S+)%": (0.8, 1.2)}),
    "two_pools": (["append_mla", "append_mla", "mla_decode"], {r"result to (\d+)%": (5, 11)}),
    "nvfp4": (["append_kv_nvfp4", "attention_decode", "attention_decode"], {r"result to (\d+)%": (9, 15)}),
    "indexer": (
        [
            "linear",
            "linear",
            "index_finish",
            "index_scores",
            "select_keys",
            "mla_decode",
            "index_scores",
            *SHARED_PROLOG,
        ],
        {r"are (\d+)% of": (90, 100), r"finds (\d+) of": (32, 32)},
    ),
    "deepseek_v4": (["append_mla", *V4_STEP, *V4_STEP], {r"prompt by (\S+)%": (0, 1)}),
    "attention_pre_quant": (["glm_norm", "glm_qkv"], {r"an RMS of (\S+),": (0.99, 1.01)}),
    "glm_qkv": (["glm_qkv"], {r"off k by (\d+)%": (3, 3)}),
}
SLOW = ("indexer", "deepseek_v4", "two_pools", "nvfp4")
READ_ON_HOST = ("attention", "deepseek_v4")  # the first also runs the reference, and the second reads a config


@pytest.mark.parametrize("name", [also(name) if name in SLOW else name for name in EXAMPLES])
def test_example(name, launching, capsys, monkeypatch):
    launched, figures = EXAMPLES[name]
    with launching(*launched, sms=8, reads_on_host=name in READ_ON_HOST):
        run_example(name, monkeypatch)
    printed = capsys.readouterr().out
    for pattern, (least, most) in figures.items():
        assert least <= float(re.search(pattern, printed)[1]) <= most, printed
