"""The whole engine, with its tokenizer's and detokenizer's processes, and two ranks on loopback."""

from collections import Counter

from tests.engines.checkpoints import random_prompt
from tests.engines.harness import in_new_process
from tests.engines.sglang.answers import BF16, assert_right


def test_each_rank_finds_the_plugin_and_runs_the_fused_layer_on_its_heads(models, tmp_path):
    answer = in_new_process(
        "tests.engines.sglang.ranks:generate",
        models["deepseek"].path,
        random_prompt(3),
        2,
        tp_size=2,
        page_size=16,
        environment={"LAUNCHES": str(tmp_path)},
    )
    ranks = [Counter(file.read_text().split()) for file in tmp_path.iterdir()]
    assert [(each["mla_prolog_up"], each["mla_decode"], each["linear"]) for each in ranks] == [(4, 4, 8)] * 2
    assert len(answer.tokens) == 2
    assert_right(models["deepseek"], [answer], BF16)
