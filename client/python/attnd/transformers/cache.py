"""The cache that `generate` takes, and what beams, drafts and reused prompts do to it."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from typing_extensions import Self

from attnd._core._owner import Owner
from attnd.client import Client
from attnd.layer import CacheType, cache_type
from attnd.operators import Dense
from attnd.session import Session
from attnd.times import StageTimes
from attnd.transformers import _latent, _marks, _prefixes, _saving
from attnd.transformers._binding import bind, unwrap
from attnd.transformers._layout import expanded_layout, find_layout
from attnd.transformers._patches import patches
from attnd.transformers._positions import Positioning
from attnd.transformers._remote import Remote
from attnd.transformers._rows import Block, Rows
from attnd.transformers._stepping import SteppedRows
from attnd.transformers._store import StoreCache


class ServerCache(StoreCache):
    """The cache of a model's decoder: one session for each row of the batch.

    It knows what its tokens were made from, so `generate` goes on from the part of a prompt that
    it holds, and drops the rest.

    Inside its `with` block the model attends through the server. Leaving the block restores the
    model, and deletes the sessions of the cache and of its copies. A forward pass that failed
    before its last layer had attended can be run again. After that its tokens are cached, as
    `get_seq_length` shows. Sessions that the server loses are prefilled again from their tokens.

    `paths` counts the steps that took each path.

    Args:
        ttl: How many idle seconds the sessions last. By default they last while it holds them.
        rollback_tokens: How far `crop` can take a sliding window back, beyond the last pass.
        cache_dtype: "int8" keeps the keys and values in 8 bits, at little over half the memory.
        keep_prefixes: `generate` goes on from the longest beginning of its prompt that the server
            has kept, from any process, and has it keep the prompt and the whole text.
        on_step: Is called with the times of every step.
    """

    store: Rows

    def __init__(
        self,
        client: Client,
        model: Module,
        *,
        ttl: float | None = None,
        rollback_tokens: int = 64,
        cache_dtype: CacheType = None,
        keep_prefixes: bool = False,
        on_step: Callable[[StageTimes], object] | None = None,
    ) -> None:
        remote = Remote(client, on_step, has_cache=True)
        self._block = Block(remote, Owner(client, ttl), keep_prefixes)
        cache_type(cache_dtype)
        self._rollback_tokens, self._cache_dtype = rollback_tokens, cache_dtype
        self._exit = contextlib.ExitStack()
        self.paths = self._block.remote.paths
        super().__init__(SteppedRows(unwrap(model), self._block))

    def __enter__(self) -> Self:
        if self._block.layout:
            raise ValueError("This ServerCache is in its `with` block already, as are its copies.")
        with contextlib.ExitStack() as undo:
            undo.enter_context(bind(self.store.model, self._block.remote, patches))
            block, model, rollback = self._block, self.store.model, self._rollback_tokens
            block.layout, block.schedule = find_layout(model, rollback, self._cache_dtype)
            block.expanded = expanded_layout(model, block.layout, rollback)
            block.latent_modules = list(filter(_latent.has_latents, model.modules()))
            has_softmax = any(isinstance(x.op, Dense) for x in self._block.layout.values())
            self._block.positioning = Positioning(self.store.model, has_softmax)
            self.store.start()
            undo.callback(self.reset)
            self._exit = undo.pop_all()
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        with self._exit:
            self._block.layout = {}
            self._block.owner.close(after_failure=exception is not None)

    @property
    def sessions(self) -> list[Session]:
        """One for each row. They change as beams are reordered."""
        return list(self.store.sessions)

    @property
    def batch_size(self) -> int:
        return len(self.store.sessions) or -1

    def reset(self) -> None:
        """Deletes the sessions, so that the cache can start on another prompt."""
        self.store.reset()

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps these rows in this order, with at most one call to fork and one to delete."""
        if self.store.length:
            rows = torch.arange(self.batch_size, device="cpu")
            self.store.select(rows[torch.as_tensor(indices, device="cpu")].tolist())

    def new(self) -> Self:
        """An empty cache for the same model. It lasts as a copy does."""
        twin = copy.copy(self)
        StoreCache.__init__(twin, SteppedRows(self.store.model, self._block))
        return twin

    def join(self, other: ServerCache) -> None:
        """Moves the rows of a copy, or of a cache from `new`, to after this one's.

        Rows are padded on the left to one length, so get the next pass's mask from `inputs_for`.
        """
        self.store.check_open()
        if not isinstance(other, ServerCache) or other._block is not self._block or other is self:
            raise ValueError("A cache can join only another of its `with` block, as from new().")
        self.store.join(other.store)

    def leave(self, rows: Iterable[int]) -> None:
        """Drops these rows, and the padding that all the others begin with."""
        every, named = range(len(self.store.sessions)), list(rows)
        if torch.as_tensor(named).dtype == torch.bool:
            raise TypeError("rows holds bools, but must hold the numbers of the rows to drop.")
        if gone := {every[row] for row in named}:
            self.store.keep([row for row in every if row not in gone])

    def inputs_for(self, input_ids: Tensor) -> dict[str, Any]:
        """The arguments of a pass that appends these [rows, tokens] ids, the cache among them."""
        self.store.check_open()
        self.store.check_rows(len(input_ids))
        past, positioning = self.store.past, self._block.positioning
        positioning.check_independent(self.store.length + input_ids.shape[1])
        mask = torch.ones(input_ids.shape, dtype=torch.bool, device="cpu")
        if self.store.length:
            mask = torch.cat([past.real, mask], 1)
        return self.as_kwargs() | {
            "input_ids": input_ids,
            "attention_mask": mask.to(input_ids.device).long(),
            "position_ids": positioning.following(past, input_ids),
        }

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([x for x in range(len(self.sessions)) for _ in range(repeats)])

    def activate_past_recording(self, **options: object) -> None:
        """Keeps each pass's inputs to recurrent layers until the next, so that `crop` can work."""
        self.store.keeps_scans = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back the last tokens. As in transformers, their number is given as a negative."""
        tokens = -operator.index(tokens_to_remove)
        if tokens < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {-tokens}.")
        if tokens >= self.store.length:
            self.reset()
        elif tokens:
            self.store.take_back(tokens)

    def save(self) -> list[Session]:
        """A fork of each row's session, with all that `load` needs. They are yours to delete."""
        if not self.store.length:
            raise ValueError("The cache is empty. Save it after a pass, inside its `with` block.")
        self.store.check_all_held("saving")
        states = _saving.encode(self.store.past, self._block.layout, self.store.model)
        forks = self.store.fork(self.store)
        for fork, state in zip(forks, states, strict=True):
            fork.set_client_state(state)
        self._block.owner.release(forks)
        return forks

    def load(self, sessions: Iterable[Session], *, trust: bool = False) -> None:
        """Goes on from forks of these sessions, of the same model. Shorter ones are padded.

        One that `save` didn't give goes back to its last record, as `get_seq_length` then shows.

        Args:
            trust: Also take sessions with no record of their model and tokens, from attnd 0.1.0.
                You vouch that this model filled them, with the beginning of the next prompt.
        """
        self.store.check_open()
        self.store.load(list(sessions), trust)

    def keep_prefix(self) -> bool:
        """Has the server keep each row for any process's `find_prefix`. False if one wasn't."""
        self.store.check_open()
        if not self.store.length:
            raise ValueError("The cache is empty. Keep it after a pass.")
        return self.store.recovering(lambda: _prefixes.keep(self.store))

    def find_prefix(self, input_ids: Tensor) -> int:
        """Fills an empty cache with the longest kept beginning of these [rows, tokens] ids.

        It gives the number of those tokens, which is never all. Run the rest through the model.
        """
        self.store.check_open()
        if self.store.length:
            raise ValueError("The cache holds tokens already. Use new(), or call its reset().")
        if input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
            raise ValueError(f"input_ids is {list(input_ids.shape)}, not [rows, tokens] integers.")
        marks = _marks.of_inputs({"input_ids": input_ids}, 0, self.store.model.config).cpu()
        _prefixes.find(
            self.store, marks, torch.ones(marks.shape[:2], dtype=torch.bool, device="cpu")
        )
        return self.store.length

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Forks the sessions. The copy lasts until it is collected, or this cache's block ends."""
        rows = (twin := self.new()).store
        rows.keeps_scans, rows.local = self.store.keeps_scans, copy.deepcopy(self.store.local)
        rows.become(self.store.fork(rows), self.store.past)
        rows.lacks_record = self.store.lacks_record
        return twin
