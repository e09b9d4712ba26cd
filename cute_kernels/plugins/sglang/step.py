"""A batch of SGLang's → block tables and lengths, made on the device with no host read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from cute_kernels.plugins.fused import Requests


@dataclass(frozen=True, eq=False)
class Step:
    """What the layers of one pool share in a forward pass."""

    requests: Requests
    slots: torch.Tensor  # of the new tokens, with -1 for padding
    # A model with sliding windows may keep those layers in a smaller pool, with slots of its own.
    in_window_pool: "Step | None" = None

    @classmethod
    def of(
        cls,
        batch: Any,
        req_to_token: torch.Tensor,
        page_size: int,
        window_space: Any | None,
        drafted_tokens: int = 0,
    ) -> Self:
        """`drafted_tokens` counts a draft model's tokens, which `batch.seq_lens` leaves out."""
        count = batch.batch_size
        mode = batch.forward_mode
        uncounted = drafted_tokens
        if mode.is_decode_or_idle():
            longest = 1
            starts = _even_starts(count, longest, req_to_token.device)
        elif mode.is_target_verify():
            longest = uncounted = batch.spec_info.draft_token_num
            starts = _even_starts(count, longest, req_to_token.device)
        else:
            longest = int(max(batch.extend_seq_lens_cpu))
            ends = batch.extend_seq_lens[:count].cumsum(0, dtype=torch.int32)
            starts = torch.nn.functional.pad(ends, (1, 0))

        # SGLang lists a slot for each token. The table keeps its full width, since the longest
        # length is known only on the device, and the kernels stop at each request's own.
        first_slots = req_to_token[:, ::page_size][batch.req_pool_indices[:count]]
        requests = Requests(
            block_table=first_slots // page_size,
            seq_lens=(batch.seq_lens[:count] + uncounted).int(),
            cu_seqlens_q=starts,
            max_seqlen_q=longest,
        )
        in_window_pool = None
        if window_space is not None:
            # Now, and not in each layer: the scheduler may change the mapping while they run.
            in_window_pool = cls(
                replace(requests, block_table=window_space.ids(first_slots).int() // page_size),
                _without_padding(window_space.ids(batch.out_cache_loc)),
            )
        return cls(requests, _without_padding(batch.out_cache_loc), in_window_pool)

    def slots_of(self, tokens: int) -> torch.Tensor:
        """SGLang may add padding to a batch, or cut it off, after it has been planned."""
        missing = tokens - len(self.slots)
        if missing <= 0:
            return self.slots[:tokens]
        return torch.nn.functional.pad(self.slots, (0, missing), value=-1)


def made_up_requests(device: torch.device) -> Requests:
    """Two requests of one token, with the types that `Step.of` gives, to compile kernels for."""
    return Requests(
        block_table=torch.zeros(2, 1, dtype=torch.int32, device=device),
        seq_lens=torch.ones(2, dtype=torch.int32, device=device),
        cu_seqlens_q=_even_starts(2, 1, device),
        max_seqlen_q=1,
    )


def _even_starts(count: int, tokens: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, (count + 1) * tokens, tokens, dtype=torch.int32, device=device)


def _without_padding(slots: torch.Tensor) -> torch.Tensor:
    """SGLang sends all padding to slot 0, where the writes would race."""
    return torch.where(slots > 0, slots, -1).long()
