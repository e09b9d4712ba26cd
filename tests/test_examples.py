"""The short examples run, and print what their operators should give."""

import runpy

import pytest

PRINTED = {
    "mla_prolog": "the cached latent rows have an RMS of 1.00",
    "mla_output": "y is [3, 1024], and differs from the 16-bit result by 1%",
    "append_mla": "fp8_ds_mla: the latent is off by 3%\nint8: the latent is off by 1%",
    "sparse_mla": "64 of 1024 keys give the dense result to 0.9%",
    "attention_pre_quant": "q has an RMS of 1.00, and the residual now 1.4",
    "glm_qkv": "q is [8, 12, 128], and the cached keys are off k by 3%",
}


@pytest.mark.parametrize("name", PRINTED)
def test_example(name, capsys):
    runpy.run_module(f"examples.{name}")
    assert PRINTED[name] in capsys.readouterr().out
