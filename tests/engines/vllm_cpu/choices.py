"""Notes the positions that our indexer chose. Near a tie, an oracle with more bits would choose others."""

import functools

import torch
from vllm.model_executor.layers.attention.attention import get_attention_context


class Recorder:
    """`by_layer` has a dict for each layer with our indexer, from a position and its token to the chosen positions."""

    def __init__(self, model, hooks):
        self.batch = None  # of the step that is running
        self.by_layer = []
        for module in model.modules():
            if type(module).__name__ == "SparseLayer" and module.indexer is not None:
                self.by_layer.append({})
                hooks.enter_context(module.register_forward_hook(functools.partial(self._note, self.by_layer[-1])))

    def _note(self, chosen, layer, *_):
        metadata, _, pool, _ = get_attention_context(layer.layer_name)
        page = pool.shape[1]
        requests = torch.arange(self.batch.num_reqs).repeat_interleave(torch.tensor(self.batch.num_scheduled_tokens))
        for row, request in enumerate(requests):
            slots = layer.topk_indices_buffer[row]
            entries = (slots[:, None] // page == metadata.block_table[request]).int().argmax(1)
            positions = (entries * page + slots % page).where(slots >= 0, -1)
            chosen[int(self.batch.positions[row]), int(self.batch.input_ids[row])] = positions.tolist()
