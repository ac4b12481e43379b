"""Sessions, whose keys, values and recurrent states stay in the server, and their steps.

A session tracks each layer's position and version, so callers only say whether a step appends or
replaces. A step that failed in any way can be sent again.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping

from typing_extensions import Self, Unpack

from attnd._core import _branches, _calls, _prefixes, _pytorch, _snapshots, _writers
from attnd._core._arrays import Array
from attnd._core._calls import Bytes, Labels
from attnd._core._executor import Executor
from attnd._core._snapshots import File
from attnd._core._steps import Target, Tracked, check_batch
from attnd._core._waiting import finish
from attnd.buffer import BufferTensor
from attnd.info import SessionInfo
from attnd.inputs import Into, ScoreInputs, StepInputs, Tensor
from attnd.operators import Operator
from attnd.result import Result
from attnd.times import StageTimes


class _Steps:
    """The steps of one session or of several. Tensors are [1, tokens, heads, dim]."""

    _executor: Executor

    @_writers.operation
    def step(
        self,
        layer: int,
        q: Array | BufferTensor[Array],
        k: Tensor,
        v: Tensor | None = None,
        *,
        replace: bool | Collection[Session] = False,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        return_state: bool = False,
        **inputs: Unpack[StepInputs],
    ) -> Result[Array]:
        """Appends k and v to the layer, and attends q over all that it then holds.

        A latent layer takes no v.

        Args:
            replace: Put them in place of the layer's last step. A batch may name some sessions.
            op: Stands in for the layer's operator, with the same kind, window and sinks.
            into: Where `out` goes, or a dict of where `out`, `lse` and `state` go.
            return_lse: Also return the natural log of each softmax's denominator.
            return_state: Also return each session's recurrent state after the step.
            inputs: Such as `bias`, `g` or `sink_k`. `attnd.inputs` describes them.
        """
        target = Target(self._executor, self._shares(), layer, replace)
        return finish(target.step((q, k, v), inputs, op, into, return_lse, return_state))

    @_writers.operation
    def store(
        self,
        layer: int,
        k: Tensor,
        v: Tensor | None = None,
        *,
        replace: bool | Collection[Session] = False,
        **inputs: Unpack[StepInputs],
    ) -> StageTimes:
        """A step that attends nothing."""
        return finish(Target(self._executor, self._shares(), layer, replace).store(k, v, inputs))

    @_pytorch.untraced
    def attend(
        self,
        layer: int,
        q: Array | BufferTensor[Array],
        *,
        op: Operator | None = None,
        into: Into = None,
        return_lse: bool = False,
        **inputs: Unpack[ScoreInputs],
    ) -> Result[Array]:
        """A step that stores nothing, in a softmax layer. Its queries count as the last tokens."""
        return finish(
            Target(self._executor, self._shares(), layer).attend(q, inputs, op, into, return_lse)
        )

    @abstractmethod
    def _shares(self) -> Mapping[Session, int | None]:
        """Each session, with its number of the packed tokens or None for all of them."""


class Session(Tracked, _Steps):
    """One sequence's state in every layer of a model. Leaving its `with` block deletes it.

    Threads may step different layers at once. A call on a layer that another thread is changing, or
    that another handle has changed, raises FailedPreconditionError.
    """

    def info(self) -> SessionInfo:
        """Asks the server. This doesn't put off the session's expiry."""
        return finish(self._info())

    def set_client_state(self, client_state: Bytes) -> None:
        """Sets the bytes that `info` gives back, and that forks and snapshots carry.

        If a crash loses them, this handle's calls raise FailedPreconditionError until they are set.
        """
        finish(self._set_client_state(client_state))

    def sync(self) -> None:
        """Returns once the session, as it is now, would survive a crash, in the state folder."""
        finish(self._executor.call(_calls.sync_session(self.id, self._known_versions())))

    def fork(self, *, ttl: float | None = None, labels: Labels = None) -> Session:
        """A copy, which shares this one's memory until either writes, and by default its `ttl`.

        It has this one's labels, with `labels` set over them. An empty value removes one.
        """
        forks = finish(_branches.fork(self._executor, [self], ttl, labels))
        return Session._of_new(self._executor, forks)[0]

    @_writers.operation
    def truncate(self, length: int, layers: Iterable[int] | None = None) -> None:
        """Keeps the first `length` tokens of those layers, by default of all.

        Raises FailedPreconditionError, and changes none, if one of them can't go back to there.
        """
        finish(_branches.truncate(self._executor, {self: length}, layers))

    def keep_prefix(
        self, hashes: Bytes, *, client_state: Bytes = b"", only_whole: bool = False
    ) -> bool:
        """Keeps what the session now holds for `find_prefix`, and says whether there was room.

        Args:
            hashes: 16 bytes for each token, which stand for it, all before it, and the model.
            client_state: That of the sessions that are made of it.
            only_whole: It is never cut, as when `client_state` holds for its last token alone.
        """
        return finish(self._executor.call(_prefixes.keep(self, hashes, client_state, only_whole)))

    def export(self, target: File) -> int:
        """Writes a snapshot to a binary file or a path, and gives its size in bytes.

        A path gets the whole snapshot, or stays as it was.
        """
        request = _calls.export_request(self.id, self._known_versions())
        return finish(_snapshots.export(self._executor, request, target))

    def delete(self) -> None:
        """Frees the session's memory. It is no error if the session is gone already."""
        finish(_calls.delete_session(self._executor, self.id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        finish(_calls.delete_session(self._executor, self.id, after_failure=exception is not None))

    def __repr__(self) -> str:
        return f"<attnd.Session {self.id}>"

    def _shares(self) -> Mapping[Session, int | None]:
        return {self: None}


class Batch(_Steps):
    """Several sessions of one server, which step in one request: all of them change, or none.

    `tokens` says how many of the packed tokens are each session's, in order:

        attnd.Batch({first: 20, second: 1}).step(0, q, k, v)  # q, k and v hold 21 tokens.
    """

    def __init__(self, tokens: Mapping[Session, int]) -> None:
        check_batch(tokens)
        self._tokens = dict(tokens)
        self._executor = next(iter(tokens))._executor

    def _shares(self) -> Mapping[Session, int | None]:
        return self._tokens
