"""Finds the cache rule with which the server reproduces a module's own `forward`, or refuses it.

Forks of Self-Forcing keep its names and change what the cache does, so the names prove nothing.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnd._core._owner import Owner
from attnd.client import Client
from attnd.wan._pattern import RENEWS_SINKS, Pattern, Rule, block_size, is_longlive
from attnd.wan._trial import Chunk, Trial, recaching_video, rolling_video

_PARAMETERS = (
    *("x", "seq_lens", "grid_sizes", "freqs", "block_mask"),
    *("kv_cache", "current_start", "cache_start", RENEWS_SINKS),
)
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# With no `local_attn_size`, Wan's `max_attention_size` is this many frames.
_USUAL_FRAMES = 21
# On a CPU, frames of more tokens than the first are tried at the size of the second.
_MOST_CPU_TOKENS, _SMALL_FRAME = 64, 24
_MOST_NEAR_TIES = 0.15


class Rules:
    """Checks the modules at once, and again for any video with other settings or frames."""

    def __init__(self, client: Client, pipeline: torch.nn.Module, modules: Sequence[Any]) -> None:
        self._client, self._forwards = client, {x: x.forward for x in modules}
        self._found: dict[object, Rule] = {}
        writers = (getattr(x, "_apply_cache_updates", None) for x in pipeline.modules())
        self._write = next(filter(None, writers), None)
        for module in modules:
            _check_interface(module)
            if is_longlive(module) and self._write is None:
                _refuse(module, "the model that writes its cache is not among what it was given")
            frames = _USUAL_FRAMES if module.local_attn_size == -1 else module.local_attn_size
            weights = (x for x in module.parameters() if x.dtype in _TYPES and not x.is_meta)
            like = next(weights, torch.empty(0, device="cpu"))
            self.find(module, max(1, module.max_attention_size // max(1, frames)), like)

    def find(self, module: Any, frame_tokens: int, like: Tensor) -> Rule:
        key = _description(module, self._forwards[module]), frame_tokens, like.dtype, like.device
        if key not in self._found:
            with torch.no_grad():
                own = self._forwards[module], self._write if is_longlive(module) else None
                check = _Check(self._client, module, *own, frame_tokens, like)
                self._found[key] = check.rule()
        return self._found[key]


def check_pipeline(pipeline: Any, names: Sequence[str], module: Any) -> None:
    """A pipeline's own cache is part of the rule: its size says when frames roll out."""
    frame_tokens, window = getattr(pipeline, "frame_seq_length", None), module.local_attn_size
    if not (names and frame_tokens) or window == -1:
        return
    twin = copy.copy(pipeline)
    try:
        type(twin)._initialize_kv_cache(twin, 1, torch.float32, torch.device("meta"))
    except TypeError as problem:
        _refuse(pipeline, f"it makes its cache in another way ({problem})")
    keys = getattr(twin, names[0])[0].get("k")
    frames = window if keys is None else keys.shape[1] // frame_tokens
    if frames < window or (frames > window and module.sink_size):
        _refuse(pipeline, f"its cache holds {frames} frames, and its window {window}")


def _check_interface(module: Any) -> None:
    parameters = inspect.signature(module.forward).parameters.values()
    named = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if others := [x for x in named[5:] if x not in _PARAMETERS]:
        _refuse(module, f"its forward also takes `{others[0]}`")
    for name in ("num_heads", "head_dim", "local_attn_size", "sink_size", "max_attention_size"):
        if not isinstance(getattr(module, name, None), int):
            _refuse(module, f"its `{name}` is {getattr(module, name, None)!r}, not an integer")


def _description(module: Any, forward: Callable[..., Any]) -> object:
    """Modules that agree in this need only one check between them."""
    settings = {n: x for n, x in vars(module).items() if not (n.startswith("_") or callable(x))}
    config = dict(settings.pop("sparse_config", None) or {})
    config["sparsity_list"] = bool(config.get("sparsity_list"))  # A trial has a list of its own.
    plain = {name: id(x) if isinstance(x, Tensor) else repr(x) for name, x in settings.items()}
    weights = [  # A trial replaces the usual ones. Any others may be part of the rule.
        (id(x), 0 if x.is_inference() else x._version)
        for name, x in module.state_dict(keep_vars=True).items()
        if name.split(".")[0] not in {*"qkvo", "norm_q", "norm_k"} and isinstance(x, Tensor)
    ]
    return type(module), getattr(forward, "__func__", forward), repr((plain, config, weights))


def _refuse(module: Any, reason: str) -> NoReturn:
    raise NotImplementedError(
        f"WanCache can't reproduce this {type(module).__name__}: {reason}. It has the cache rules "
        "of Self-Forcing, Light Forcing and LongLive. Run this model with its own cache."
    )


class _Check:
    def __init__(
        self, client: Client, module: Any, forward: Any, write: Any, frame_tokens: int, like: Tensor
    ) -> None:
        self._client, self._module, self._forward, self._like = client, module, forward, like
        self._write = write
        most, local = module.max_attention_size // frame_tokens, module.local_attn_size
        self._most_frames = min(most, _USUAL_FRAMES if local == -1 else 2 * local)
        self._window = self._most_frames if local == -1 else local
        self._config = dict(getattr(module, "sparse_config", None) or {})
        self._is_sparse = bool(self._config.get("sparsity_list"))
        self._declared = Rule(bool(getattr(module, "long_video_gen", False)))
        if not self._is_sparse or local > most:  # Settings that can't work get their own message.
            Pattern(module, frame_tokens, like.device, self._declared)
        is_large = like.is_cpu and frame_tokens > _MOST_CPU_TOKENS
        self._frame_tokens = _SMALL_FRAME if is_large else frame_tokens

    def rule(self) -> Rule:
        sinks = max(0, min(self._module.sink_size, self._window - 1))
        video = rolling_video(self._window, sinks)
        trial, want = self._run(video)
        rules = [self._declared, Rule(not self._declared.moves_sinks)][: 1 + bool(sinks)]
        differences = []
        for rule in rules:
            if (difference := self._compare(trial, rule, want)) is None:
                break
            differences.append(difference)
        else:
            _refuse(self._module, differences[0])
        if self._is_sparse:
            rule = rule._replace(selects=self._selects(rule, sinks))
        if sinks > 1:
            rule = self._with_empty_sinks(rule)
        if self._is_sparse or self._module.local_attn_size == -1:
            return rule
        return self._with_recache(rule, sinks)

    def _with_recache(self, rule: Rule, sinks: int) -> Rule:
        """LongLive's videos need it. Few others do, so refuse only those."""
        is_needed, recaching = self._write is not None, rule._replace(recaches=True)
        fills_slowly = is_needed and sinks > 1 and rule.empty_sinks != "unknown"
        try:
            trial, want = self._run(recaching_video(self._window, sinks, is_needed, fills_slowly))
            if (difference := self._compare(trial, recaching, want)) is not None:
                _refuse(self._module, difference)
        except NotImplementedError:
            if is_needed:
                raise
            return rule
        return recaching

    def _with_empty_sinks(self, rule: Rule) -> Rule:
        """Few videos begin with a chunk that is shorter than the sinks, so refuse only those."""
        try:
            trial, want = self._run([Chunk(0, 1), Chunk(1, 1), Chunk(1, 1, is_repeat=True)])
        except NotImplementedError:
            return rule._replace(empty_sinks="unknown")
        rules = (rule, rule._replace(empty_sinks="zeros"))
        fits = (x for x in rules if self._compare(trial, x, want) is None)
        return next(fits, rule._replace(empty_sinks="unknown"))

    def _selects(self, rule: Rule, sinks: int) -> bool:
        """Whether the module drops blocks. It must drop the server's, but for a few near ties."""
        frames = min(3, self._window - sinks)
        video = [Chunk(first, frames) for first in range(0, self._window + 2 * frames, frames)]
        sparsities = []
        for first, *_ in video:  # Keep over half of the blocks that the kept frames offer.
            seen = min(first + frames, self._window)
            offered = min(seen, self._config.get("keep_frames", 6) + frames)
            sparsities.append(1 - (offered + 1.5) / (2 * seen) if first else 0.0)
        trial, results = self._run(video, sparsities)
        full = slice(max(0, sinks - 1) // frames, None)  # The passes in which no sink is empty.
        want, tolerance = torch.cat(results[full], 1), _tolerance(results[0])
        if _errors(torch.cat(self._run(video)[1][full], 1), want) <= tolerance:
            return False  # Light Forcing is dense on GPUs that it has no kernel for.
        with _sessions(self._client) as owner:
            got = torch.cat(list(trial.run_in_server(owner, rule))[full], 1)
        shape = -1, block_size(self._config, self._like.device), self._module.num_heads
        got, want = (x.view(*shape, self._module.head_dim) for x in (got, want))
        share = 1 - float((_errors(got, want, over=(1, 3)) <= tolerance).float().mean())
        if share > _MOST_NEAR_TIES:
            _refuse(self._module, f"{share:.0%} of its blocks of queries pick other keys")
        return True

    def _run(
        self, video: list[Chunk], sparsities: Sequence[float] = ()
    ) -> tuple[Trial, list[Tensor]]:
        """The module's own results. Without `sparsities`, sparse attention keeps every block."""
        settings, tokens = {}, self._frame_tokens
        if self._is_sparse:
            block = block_size(self._config, self._like.device)
            tokens, frames = 2 * block, video[-1].first_frame + video[-1].frames
            config = self._config | {"BLKQ": block, "BLKK": block, "frame_seq": tokens}
            config["sparsity_list"] = sparsities or [0.0] * frames
            if not sparsities:
                config |= {"keep_frames": self._window, "keep_sink": 0, "keep_near": 0}
            settings["sparse_config"] = config
        sizes = {"max_attention_size": self._most_frames * tokens}
        trial = Trial(self._module, self._forward, settings | sizes, tokens, self._like, video)
        Pattern(trial.module, tokens, self._like.device, self._declared)
        try:
            parameters = inspect.signature(self._forward).parameters
            want = trial.run_locally("cache_start" in parameters, self._write)
        except Exception as problem:
            if hasattr(self._module, "sparse_config") and not self._is_sparse:
                self._is_sparse = True  # Light Forcing's code needs a list, even to be dense.
                try:
                    return self._run(video)
                finally:
                    self._is_sparse = False
            _refuse(
                self._module,
                f"its own forward fails on a trial video, in {self._like.dtype} on "
                f"{self._like.device} ({problem!r}). If it needs a GPU, move it there first",
            )
        if not isinstance(want[0], Tensor):
            _refuse(self._module, f"its forward returns a {type(want[0]).__name__}, not a tensor")
        return trial, want

    def _compare(self, trial: Trial, rule: Rule, want: list[Tensor]) -> str | None:
        """Says where the server's results first differ, if they do."""
        tolerance = _tolerance(want[0])
        with _sessions(self._client) as owner:
            for chunk, x, y in zip(
                trial.chunks, trial.run_in_server(owner, rule), want, strict=True
            ):
                error = float(_errors(x, y)) if x.shape == y.shape else 1.0
                if not error <= tolerance:
                    return (
                        f"at frame {chunk.first_frame} of a trial video, with a window of "
                        f"{self._window}, its own result differs from the server's by {error:.1%}"
                    )
        return None


@contextlib.contextmanager
def _sessions(client: Client) -> Iterator[Owner]:
    owner = Owner(client, None)
    try:
        yield owner
    except BaseException:
        owner.close(after_failure=True)
        raise
    owner.close()


def _tolerance(result: Tensor) -> float:
    """Wan's attention may round to bfloat16 whatever the model's type, which its result shows."""
    return 2e-2 if result.bfloat16().to(result.dtype).equal(result) else 4e-3


def _errors(got: Tensor, want: Tensor, over: tuple[int, ...] | None = None) -> Tensor:
    """The relative RMS, over those axes or all."""
    squares = ((got.float() - want).square(), want.float().square())
    return (squares[0].sum(over) / squares[1].sum(over)).sqrt()
