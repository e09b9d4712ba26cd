"""Where one step's tokens stand in their requests and in the cache.

Nothing here reads a tensor on the host.
"""

import dataclasses
from dataclasses import dataclass

import torch

from cute_kernels.nn.padding import cu_seqlens_of, real_first
from cute_kernels.ops import checks
from cute_kernels.ops.checks import INDICES, check_tensor


@dataclass(frozen=True, eq=False)
class Step:
    """Made by `MlaAttention.plan`, once for all of a model's layers.

    Tokens are [batch, tokens], or ragged [tokens].
    """

    shape: tuple[int, ...]  # of the caller's tokens
    order: torch.Tensor | None  # a padded batch is made ragged: its real tokens, then its padding
    page_size: int
    pages: torch.Tensor  # [batch, width]: each request's pages, with -1 for those of other ranks
    requests: torch.Tensor  # of each token
    positions: torch.Tensor  # negative for padding
    slots: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    block_table: torch.Tensor  # these four are what attention is given
    seq_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor | None
    max_seqlen_q: int | None
    # That a request can have, counting its new ones. 0 if other ranks hold some of its pages.
    most_keys: int = 0
    max_seqlen_k: int | None = None  # a hint
    least_new: int = 0  # of a ragged step's `most_keys`, so many cannot be from before it
    # The slots and counts that the last layer with an indexer chose, for layers that have none.
    chosen: list[torch.Tensor] = dataclasses.field(default_factory=list, init=False)

    @property
    def tokens(self) -> int:
        return self.positions.numel()

    @property
    def most_earlier_keys(self) -> int:
        """A bound on a request's keys from before this step."""
        least_new = self.positions.shape[1] if self.cu_seqlens_q is None else self.least_new
        return max(self.most_keys - least_new, 0)

    @property
    def least_pairs(self) -> int:
        """About the fewest pairs of a query and a key that it sees, as far as the host knows."""
        mean = self.tokens // len(self.seq_lens)
        longest = min(self.max_seqlen_q or mean, self.tokens)
        keys = min(max(self.max_seqlen_k or 0, longest), self.most_keys)
        return max(self.tokens * mean // 2, longest * keys - longest * longest // 2)

    @property
    def capacity(self) -> int:
        """The most tokens that a request can hold, over all ranks."""
        return self.pages.shape[1] * self.page_size

    def arranged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Reorder the caller's tokens into the operators'."""
        return tensor if self.order is None else tensor.flatten(0, 1)[self.order]

    def restored(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undo `arranged`."""
        if self.order is None:
            return tensor
        return torch.empty_like(tensor).index_copy_(0, self.order, tensor).unflatten(0, self.shape)

    def selected_slots(self, selected: torch.Tensor) -> torch.Tensor:
        """Returns the slots of each token's positions [..., topk]. A later position has none."""
        check_tensor("selected", selected, INDICES, (*self.shape, "topk"))
        selected = self.arranged(selected).long()
        selected = selected.where(selected <= self.positions[..., None], -1)
        return _slots(self.pages, self.page_size, self.requests[..., None], selected).int()

    def new_keys(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the new tokens' slots [tokens] without the padding, and their cu_seqlens."""
        lengths, counts = self._lengths_and_new_counts()
        ends = counts.cumsum(0)
        rows = torch.arange(self.tokens, device=ends.device)
        requests = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
        positions = lengths[requests] - ends[requests] + rows
        starts = torch.cat((ends.new_zeros(1), ends)).int()
        return _slots(self.pages, self.page_size, requests, positions), starts

    def earlier_keys(self, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns some positions' slots [batch, count], and how many of those precede the step."""
        lengths, counts = self._lengths_and_new_counts()
        requests = torch.arange(len(lengths), device=lengths.device)[:, None]
        positions = torch.arange(first, first + count, device=lengths.device)
        slots = _slots(self.pages, self.page_size, requests, positions)
        return slots, (lengths - counts - first).clamp(0, count).int()

    def _lengths_and_new_counts(self) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = self.seq_lens.long().clamp(0, self.capacity)
        if self.cu_seqlens_q is None:
            return lengths, lengths.clamp(max=self.positions.shape[1])
        return lengths, lengths.minimum(self.cu_seqlens_q.clamp(0, self.tokens).diff())


@dataclass(frozen=True, eq=False)
class StepPlanner:
    """Page p of a request is entry p div ranks of the block table of rank p mod ranks."""

    page_size: int
    rank: int
    ranks: int
    frequencies: torch.Tensor
    rope_gain: float

    def of_batch(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor | None,
        tokens: int,
        cu_seqlens_q: torch.Tensor | None,
        attention_mask: torch.Tensor | None,
        max_seqlen_q: int | None = None,
    ) -> Step:
        """Plan a padded, dense or ragged batch, whichever the arguments describe."""
        if attention_mask is not None:
            if seq_lens is not None or cu_seqlens_q is not None:
                raise ValueError(
                    "attention_mask was given with seq_lens or cu_seqlens_q; "
                    "it stands in place of both"
                )
            return self.padded(block_table, attention_mask, tokens)
        if seq_lens is None:
            raise ValueError(
                "neither seq_lens nor attention_mask was given; "
                "one must say how long the requests are"
            )
        if cu_seqlens_q is None:
            return self.dense(block_table, seq_lens, tokens)
        return self.ragged(block_table, seq_lens, tokens, cu_seqlens_q, max_seqlen_q)

    def dense(self, block_table: torch.Tensor, seq_lens: torch.Tensor, tokens: int) -> Step:
        self._check(block_table, tokens, seq_lens=seq_lens)
        check_tensor("seq_lens", seq_lens, INDICES, block_table.shape[:1])
        requests = torch.arange(len(seq_lens), device=seq_lens.device)[:, None]
        positions = seq_lens[:, None] - tokens + torch.arange(tokens, device=seq_lens.device)
        step = self._step(block_table, seq_lens, requests, positions)
        if tokens > 1 or self.ranks == 1:
            return step
        # A lone query needs no causal mask, so attention can leave out the other ranks' pages and
        # save their time.
        round_keys = self.page_size * self.ranks  # a page on every rank
        in_whole_rounds = seq_lens // round_keys * self.page_size
        in_last_round = seq_lens % round_keys - self.rank * self.page_size
        own_keys = in_whole_rounds + in_last_round.clamp(0, self.page_size)
        return dataclasses.replace(step, block_table=block_table, seq_lens=own_keys)

    def ragged(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        tokens: int,
        starts: torch.Tensor,
        longest: int | None,
    ) -> Step:
        self._check(block_table, tokens, seq_lens=seq_lens, cu_seqlens_q=starts)
        check_tensor("seq_lens", seq_lens, INDICES, block_table.shape[:1])
        check_tensor("cu_seqlens_q", starts, INDICES, (len(block_table) + 1,))
        starts = starts.cummax(0).values  # unused requests may be padded with 0 or -1
        ends = starts[1:]
        rows = torch.arange(tokens, device=starts.device)
        requests = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
        is_real = (starts[0] <= rows) & (rows < ends[-1])
        positions = (seq_lens[requests] - ends[requests] + rows).where(is_real, -1)
        step = self._step(block_table, seq_lens, requests, positions)
        return dataclasses.replace(step, cu_seqlens_q=starts, max_seqlen_q=longest)

    def padded(self, block_table: torch.Tensor, mask: torch.Tensor, tokens: int) -> Step:
        self._check(block_table, tokens, attention_mask=mask)
        check_tensor("attention_mask", mask, (torch.bool, *INDICES), (len(block_table), "length"))
        capacity = block_table.shape[1] * self.ranks * self.page_size
        if not tokens <= mask.shape[1] <= capacity:
            raise ValueError(
                f"attention_mask has {mask.shape[1]} columns; it must cover the earlier tokens "
                f"and the {tokens} new ones, and block_table holds {capacity}"
            )
        mask = mask.bool()
        length = mask.shape[1]
        seq_lens = mask.sum(1, dtype=torch.int32)
        return self.without_padding(block_table, seq_lens, mask[:, length - tokens :], length)

    def without_padding(
        self, block_table: torch.Tensor, seq_lens: torch.Tensor, is_real: torch.Tensor, length: int
    ) -> Step:
        """For new tokens of which `is_real` [batch, tokens] marks those that seq_lens counts.

        `length` is at least the columns of the padded batch, the new ones included.
        """
        tokens = is_real.shape[1]
        if tokens == 1:
            return self.dense(block_table, seq_lens * is_real[:, 0], 1)
        step = self.ragged(block_table, seq_lens, is_real.numel(), cu_seqlens_of(is_real), tokens)
        return dataclasses.replace(
            step,
            shape=tuple(is_real.shape),
            order=real_first(is_real),
            most_keys=min(length, step.most_keys),
            max_seqlen_k=length,
            least_new=tokens,
        )

    def _check(self, block_table: torch.Tensor, tokens: int, **others: torch.Tensor) -> None:
        check_tensor("block_table", block_table, INDICES, ("batch", "pages"))
        checks.check_not_empty(block_table=block_table)
        checks.check_instance("tokens", tokens, int)
        if tokens < 0:
            raise ValueError(f"tokens is {tokens}; it must be 0 or more")
        for name, tensor in others.items():
            checks.check_instance(name, tensor, torch.Tensor)
        checks.common_device(**{"the layer": self.frequencies}, block_table=block_table, **others)

    def _step(
        self,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        requests: torch.Tensor,
        positions: torch.Tensor,
    ) -> Step:
        pages = block_table
        if self.ranks > 1:
            pages = block_table.new_full((len(block_table), block_table.shape[1] * self.ranks), -1)
            pages[:, self.rank :: self.ranks] = block_table
        angles = positions[..., None] * self.frequencies
        return Step(
            shape=tuple(positions.shape),
            order=None,
            page_size=self.page_size,
            pages=pages,
            requests=requests,
            positions=positions,
            slots=_slots(pages, self.page_size, requests, positions),
            cos=angles.cos() * self.rope_gain,
            sin=angles.sin() * self.rope_gain,
            block_table=pages,
            seq_lens=seq_lens,
            cu_seqlens_q=None,
            max_seqlen_q=None,
            most_keys=pages.shape[1] * self.page_size if self.ranks == 1 else 0,
        )


def _slots(
    pages: torch.Tensor, page_size: int, requests: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Returns the slot of each position in its request, or -1 if this rank has no page for it."""
    column = positions // page_size
    page = pages[requests, column.clamp(0, pages.shape[1] - 1)].long()
    has_page = (column >= 0) & (column < pages.shape[1]) & (page >= 0)
    return (page * page_size + positions % page_size).where(has_page, -1)
