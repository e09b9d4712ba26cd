"""`MlaAttention` on the kernels, against the Hugging Face layer that it was built from."""

import pytest
import torch

from cute_kernels.nn import MlaAttention
from cute_kernels.nn.expanded import ExpandedForm
from tests.helpers.accuracy import BOUND, Random, assert_rows_within, row_errors, same_bits
from tests.helpers.mla_models import HIDDEN, Model, prefill, save
from tests.kernels.cases import BF16, DEVICE, indices

LENGTHS = (21, 3, 18)
TABLE = [[4, 1], [0, -1], [2, 5]]
NARROW, WIDE = (("mla_prolog_down", "mla_prolog_up", name, "linear", "linear") for name in ("mla_decode", "mla_wide"))


class Batch:
    """Three requests. The kernels may be 1.25 times as far from Hugging Face as the reference is on an FP8 cache."""

    def __init__(self, model, lengths=LENGTHS):
        self.model, self.table = model, indices(TABLE)
        self.x = Random(1, BF16, DEVICE).normal(sum(lengths), HIDDEN).split(lengths)
        self.expected, self.selected = zip(*((model(x), model.selected) for x in self.x), strict=True)

    def layer(self):
        layer = MlaAttention.from_huggingface(self.model.attention, dtype=BF16, device=DEVICE)
        layer.allocate_cache(6, 16, index_format=None)
        layer.cache.scale.fill_(torch.nan)
        return layer

    def check(self, *results):
        assert_rows_within(torch.cat(results), torch.cat(self.expected), self.bound)

    def padded(self, rows, mask, padding=torch.nan):
        batch = rows[0].new_full((*mask.shape, rows[0].shape[1]), padding)
        batch[mask.bool()] = torch.cat(rows)
        return batch


@pytest.fixture(scope="module")
def batch():
    batch = Batch(Model())
    plain = MlaAttention.from_huggingface(batch.model.attention, dtype=BF16)
    results = torch.cat([prefill(plain, x.cpu()) for x in batch.x])
    batch.bound = 1.25 * row_errors(results, torch.cat(batch.expected).cpu()).max().item()
    assert batch.bound < BOUND[torch.float8_e4m3fn]
    return batch


def test_ragged_prompts_in_chunks_beside_decoding_and_then_a_decode_step(launching, batch):
    layer, results, done = batch.layer(), [[], [], []], [0, 0, 0]
    for counts in ([17, 1, 0], [3, 1, 17]):
        rows = [x[first : first + count] for x, first, count in zip(batch.x, done, counts, strict=True)]
        done = [first + count for first, count in zip(done, counts, strict=True)]
        x = torch.cat((*rows, torch.full_like(rows[0][:2], torch.nan)))  # with a graph's padding
        starts = indices([0, *counts]).cumsum(0, dtype=torch.int32)
        starts[-1] *= bool(counts[-1])  # some engines mark an unused request so
        with launching(*WIDE):
            y = layer(x, layer.plan(batch.table, indices(done), tokens=len(x), cu_seqlens_q=starts, max_seqlen_q=17))
        assert not y[-2:].any()
        for result, piece in zip(results, y[:-2].split(counts), strict=True):
            result.append(piece)
    with launching(*NARROW):
        y = layer(torch.stack([x[-1:] for x in batch.x]), layer.plan(batch.table, indices(LENGTHS), tokens=1))
    batch.check(*(torch.cat((*result, last)) for result, last in zip(results, y, strict=True)))


@pytest.mark.full
def test_prompts_in_the_expanded_form(launching, batch, monkeypatch):
    monkeypatch.setattr(ExpandedForm, "pays_off", lambda *_: True)
    layer, results = batch.layer(), []
    names = (*NARROW[:2], "attention_decode", "attention_decode", "merge_states", "linear", "linear")
    for pieces, lengths in (([x[:2] for x in batch.x], [2] * 3), ([x[2:] for x in batch.x], LENGTHS)):
        counts = [len(piece) for piece in pieces]
        starts = indices([0, *counts]).cumsum(0, dtype=torch.int32)
        with launching(*names, sms=4):
            step = layer.plan(batch.table, indices(lengths), tokens=sum(counts), cu_seqlens_q=starts)
            results.append(layer(torch.cat(pieces), step).split(counts))
    batch.check(*(torch.cat(pieces) for pieces in zip(*results, strict=True)))


def test_rows_before_the_first_ragged_request_get_no_slot(batch):
    """They would otherwise overwrite its earlier tokens."""
    step = batch.layer().plan(batch.table[:1], indices([9]), tokens=5, cu_seqlens_q=indices([2, 4]))
    assert step.slots.tolist() == [-1, -1, 4 * 16 + 7, 4 * 16 + 8, -1]


def test_a_batch_padded_on_the_left_on_the_right_and_within(launching, batch):
    mask = indices([[1] * 21, [0] * 17 + [1, 1, 1, 0], [1] * 17 + [0, 0, 0, 1]], torch.int64)
    layer, x = batch.layer(), batch.padded(batch.x, mask)
    with launching(*WIDE, *NARROW):
        prompt = layer(x[:, :20], layer.plan(batch.table, attention_mask=mask[:, :20], tokens=20))
        last = layer(x[:, 20:], layer.plan(batch.table, attention_mask=mask, tokens=1))
    y = torch.cat((prompt, last), 1)
    batch.check(y[mask == 1])
    assert not y[mask == 0].any()


@pytest.mark.full
def test_a_step_compiles_into_one_graph(launching, batch):
    def step(layer, x, mask):
        return layer(x, layer.plan(batch.table, attention_mask=mask, tokens=2))

    x, mask, layers = (
        torch.stack([x[:2] for x in batch.x]),
        indices([[1, 1], [0, 1], [1, 1]]),
        [batch.layer(), batch.layer()],
    )
    with launching(*NARROW * 2, reads_on_host=True):  # one graph cannot
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)(layers[0], x, mask)
        assert same_bits(compiled, step(layers[1], x, mask))
    assert same_bits(*(layer.cache.pool for layer in layers))


def test_a_sparse_model_attends_to_what_its_indexer_selects(launching, batch):
    sparse = Batch(Model("deepseek_v32", heads=2, index_topk=2, index_n_heads=2), (4, 2))
    mask = indices([[1, 1, 1, 1], [0, 0, 1, 1]])
    layer, x, sparse.bound = sparse.layer(), sparse.padded(sparse.x, mask), batch.bound
    step, selected = (
        layer.plan(sparse.table[:2], attention_mask=mask, tokens=4),
        sparse.padded(sparse.selected, mask, 0),
    )

    def indexer(cq):
        attention = sparse.model.attention
        expected = attention.q_a_layernorm(attention.q_a_proj(torch.cat(sparse.x).cpu().float()))
        assert_rows_within(cq[mask == 1].cpu(), expected, BOUND[BF16])
        return selected.to(DEVICE)

    with launching(*NARROW):
        with pytest.raises(ValueError, match="attends to the 2 that its indexer selects"):
            layer(x, step)
        y = layer(x, step, indexer)
    sparse.check(y[mask == 1])


def test_a_model_with_no_query_rank(launching, batch):
    model = Model("deepseek_v2", heads=2, q_lora_rank=None, first_k_dense_replace=1)
    layer, x = MlaAttention.from_huggingface(model.attention, dtype=BF16, device=DEVICE), batch.x[0][:8]
    with launching(*NARROW):
        y = prefill(layer, x)
    assert_rows_within(y, model(x), batch.bound)


@pytest.mark.full
def test_a_sharded_checkpoint_in_fp8_blocks(launching, batch, tmp_path):
    model, x = Model(heads=2), batch.x[0][:8]
    save(tmp_path, model.config, model.quantise(), shards=3)
    layer = MlaAttention.from_checkpoint(tmp_path, 3, device=DEVICE)
    with launching(*NARROW):
        y = prefill(layer, x)
    plain = prefill(MlaAttention.from_checkpoint(tmp_path, 3), x.cpu())
    assert_rows_within(y, model(x), 1.25 * row_errors(plain, model(x).cpu()).max().item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "neither seq_lens nor attention_mask"),
        ({"seq_lens": [1, 1]}, r"seq_lens has shape \[2\]; it must be \[3\]"),
        ({"seq_lens": [1] * 3, "attention_mask": [[1]] * 3}, "stands in place of both"),
        ({"seq_lens": [1] * 3, "cu_seqlens_q": [0, 1, 2]}, "cu_seqlens_q has shape"),
        ({"attention_mask": [[1] * 33] * 3}, "block_table holds 32"),
        ({"attention_mask": [[1]] * 3}, "must cover the earlier tokens and the 2 new ones"),
        ({"seq_lens": [2] * 3}, r"x has shape \[3, 1, 256\]; it must be \[3, 2, 256\]"),
    ],
)
def test_a_bad_step_launches_nothing(launching, batch, options, message):
    layer, options = batch.layer(), {name: indices(values) for name, values in options.items()}
    with launching(), pytest.raises(ValueError, match=message):
        layer(batch.x[1][:, None], layer.plan(batch.table, tokens=2, **options))


@pytest.mark.full
def test_a_layer_on_an_nvfp4_cache_is_as_near_as_the_reference_is(launching, batch):
    def prompt_and_step(device):
        layer = MlaAttention.from_huggingface(batch.model.attention, dtype=BF16, device=device)
        layer.allocate_cache(6, 16, format="nvfp4_ds_mla", index_format=None).cache.pool.fill_(0xFF)
        x, table = batch.x[0].to(device)[None], batch.table[:1].to(device)
        steps = (layer.plan(table, table.new_tensor([end]), tokens=tokens) for end, tokens in ((20, 20), (21, 1)))
        return torch.cat([layer(part, step)[0] for part, step in zip(x.split(20, 1), steps, strict=True)])

    bound = 1.25 * row_errors(prompt_and_step("cpu"), batch.expected[0].cpu()).max().item()
    with launching(*NARROW, *NARROW, reads_on_host=True):  # building the layer does
        assert_rows_within(prompt_and_step(DEVICE), batch.expected[0], bound)
    assert bound < 0.25
