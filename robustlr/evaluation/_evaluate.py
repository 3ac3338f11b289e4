"""The driver over the attacks: any number of examples, in bounded memory, spending nothing on those already broken."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_integer
from robustlr._tree import PyTree
from robustlr.attacks import (
    ApplyFn,
    AttackResult,
    Bounds,
    Diagnostics,
    EnsembleResult,
    adaptations,
    assemble,
    check_labels,
    check_threat,
    full_precision,
    infer,
)
from robustlr.evaluation._batches import Batches, Function, Setting, as_stages
from robustlr.evaluation._random_models import RandomBatches, RandomScoreboard
from robustlr.evaluation._scoreboard import Record, Scoreboard
from robustlr.reports import duration, stage_name
from robustlr.runtime import Devices, Progress, as_path, hosts, locked
from robustlr.store import digest

SAVE_SECONDS = 10.0
_LARGEST_BATCH = 1024  # Unless more is asked for, and there are examples to fill it.
_MOST_LANES = 16


@full_precision
def evaluate(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: Any,
    y: Any,
    *,
    norm: str,
    eps: float,
    ensemble: str | Sequence[str | Callable[..., AttackResult]] = "standard",
    image_shape: Sequence[int] | None = None,
    channels_first: bool | None = None,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
    batch_size: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    save_points: bool = True,
    progress: bool = True,
) -> EnsembleResult:
    """Runs AutoAttack, or other attacks in series, over a data set on all devices of all hosts.

    The result is that of `attacks.autoattack` with the same key, up to rounding, whatever the batch size. It holds
    NumPy arrays. Calling again with the same `apply_fn` object and new parameters or radius compiles nothing.
    The arguments that are not listed here are as in `attacks.autoattack`, and `x` may be a memory map.

    Args:
        ensemble: As in `attacks.autoattack`. A list may also hold functions with the attacks' calling convention,
            such as `functools.partial(attacks.pgd, steps=50)`. Their points are projected on the ball and the box.
        batch_size: Examples under attack at once, over a host's devices and cores. By default, what suits them.
        folder: Where to save progress every few seconds. The same call again resumes from it, or returns the
            finished result. Another call is refused: `apply_fn` is known by its logits and gradients near two
            inputs, and a function in `ensemble` by its source and bound arguments.
        save_points: Whether `folder` gets the adversarial inputs, which are all but copies of `x`. Without them, a
            resumed call has the same figures, and the clean input in place of each point that was found before.
        progress: Whether to show a time estimate, progress and warnings on standard error.

    Examples:
        >>> from robustlr import training
        >>> x, y = np.float32([[0.9, 0.1], [0.55, 0.45]]), np.array([0, 0])
        >>> problem = jax.random.key(0), lambda w, x: x @ w, jnp.eye(2), x, y
        >>> training.evaluate(*problem, norm="linf", eps=0.1, ensemble="quick", progress=False).robust.tolist()
        [True, False]
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((key, params, x, y, eps))):
        raise TypeError("evaluate cannot be traced. Inside jit, use robustlr.attacks.autoattack.")
    label, searches = assemble(as_stages(ensemble), image_shape, channels_first, stochastic)
    x, y, devices = np.asarray(x), np.asarray(y), Devices(local=True)
    check_threat(x, norm, eps, bounds)
    size, lanes = json.loads(hosts.from_first(json.dumps(_layout(batch_size, x, devices)).encode()))
    setting = Setting.of(key, apply_fn, params, eps, bounds, norm=norm, stochastic=stochastic)
    setting, classes = _traced(setting, jax.ShapeDtypeStruct((size, *x.shape[1:]), jnp.result_type(x.dtype, "float32")))
    check_labels(y, len(x), classes)
    notes = adaptations(searches, x.shape[1:], classes)

    batches = (RandomBatches if stochastic else Batches)(devices.replicate(setting), x, y, size, lanes, devices)
    board = RandomScoreboard.of(x, 1 + len(searches)) if stochastic else Scoreboard.new(x)
    with _saving(folder, board, batches, searches, save_points) as save:
        _Driver(batches, board, searches, classes, save, Progress(progress)).finish()
    return EnsembleResult(
        adversarial=board.adversarial,
        nonfinite_gradients=board.nonfinite,
        perturbation=board.perturbation,
        diagnostics=Diagnostics(**board.checks),
        attack=label,
        stages=("clean", *(search.name for search in searches)),
        notes=notes,
        **board.verdicts(key),
    )


class _Driver:
    def __init__(
        self,
        batches: Batches,
        board: Scoreboard,
        searches: Sequence[Any],
        classes: int,
        save: Callable[[], None],
        progress: Progress,
    ) -> None:
        self._batches, self._board, self._searches, self._classes = batches, board, searches, classes
        self._save, self._progress, self._width = save, progress, batches.size * batches.lanes * hosts.count()

    def finish(self) -> None:
        board = self._board
        if board.stage > len(self._searches):
            return
        if board.stage:
            self._progress.say(f"Resuming in {stage_name(self._searches[board.stage - 1].name)}.")
        else:
            self._examine()
        for finding in Diagnostics(**board.checks).warnings:
            self._progress.say(f"Warning: {finding.message}")
        self._estimate()
        with self._progress.share_bar(self._passes_left()) as bar:
            for search in self._searches[board.stage - 1 :]:
                began = time.monotonic()
                bar.set_description_str(stage_name(search.name), refresh=False)
                for _ in self._attack(search):
                    bar.total = bar.n + search.passes(self._classes) + self._passes_left()
                    bar.set_postfix_str(f"{board.accuracy:.1%} stand", refresh=False)
                    bar.update(search.passes(self._classes))
                self._end_stage(search.name, began)

    def _examine(self) -> None:
        board, size, began = self._board, self._batches.size, time.monotonic()
        for start in range(0, len(board.survived), size):
            index = np.arange(start, min(start + size, len(board.survived)))
            verdicts, diagnostics = self._batches.examine(index)
            board.start(index, verdicts)
            for name, mask in board.checks.items():
                mask[index] = getattr(diagnostics, name)
        self._end_stage("clean", began)

    def _attack(self, search: Any) -> Iterator[None]:
        """Yields after each batch."""
        board, runs, saved = self._board, search.runs(self._classes), time.monotonic()
        while len((batch := board.next_batch(self._width, runs, search.chained))[0]):
            own = self._batches.attempt(search, hosts.own_share(batch[0]), hosts.own_share(batch[1]), board.carried)
            attempt = hosts.gathered(own, len(batch[0]))
            for index, run, *outcome in zip(batch[0].tolist(), batch[1], *attempt, strict=True):
                board.record(index, *outcome, carry=search.chained and run + 1 < runs)  # type: ignore[misc]
            if hosts.anywhere(time.monotonic() - saved >= SAVE_SECONDS):
                self._save()
                saved = time.monotonic()
            yield

    def _end_stage(self, name: str, began: float) -> None:
        self._board.next_stage()
        self._save()
        share, took = self._board.accuracy, duration(time.monotonic() - began)
        self._progress.say(f"{stage_name(name):<9} {share:6.1%}  ({took})")

    def _passes_left(self) -> int:
        """Over whole batches, if no more examples break."""
        board, total = self._board, 0
        done = board.next_run[board.standing]
        for search in self._searches[board.stage - 1 :]:
            left = search.runs(self._classes) - done
            batches = max(math.ceil(left.sum() / self._width), left.max(initial=0) if search.chained else 0)
            total, done = total + int(batches) * search.passes(self._classes), 0 * done
        return total

    def _estimate(self) -> None:
        if not self._progress.enabled or any(isinstance(search, Function) for search in self._searches):
            return
        seconds = []
        for _ in range(3):
            began = time.monotonic()
            self._batches.logits(np.arange(min(self._batches.size, len(self._board.survived))))
            seconds.append(time.monotonic() - began)
        estimate = duration(min(seconds) * self._batches.lanes * self._passes_left())
        self._progress.say(
            f"Once compiled, the attacks take about {estimate} if no example breaks, and less as they do."
        )


def default_batch_size(x: np.ndarray) -> int:
    return math.prod(_layout(None, x, Devices(local=True)))


def _layout(batch_size: int | None, x: np.ndarray, devices: Devices) -> tuple[int, int]:
    """The size of a batch, and the lanes. A core is fastest when its batch stays in its cache; a GPU, when full."""
    on_cpu = devices.platform == "cpu"
    lanes = min(_cores(), _MOST_LANES) if on_cpu and devices.count == 1 else 1
    if batch_size is not None:
        check_integer("batch_size", batch_size)
        batch_size = min(batch_size, max(len(x), _LARGEST_BATCH))
        lanes = min(lanes, batch_size)
        return math.ceil(batch_size // lanes / devices.count) * devices.count, lanes
    entries, least, most = (2**15, 8, 64) if on_cpu else (2**22, 32, _LARGEST_BATCH)
    fitting = 2 ** math.floor(math.log2(np.clip(entries / x[0].size, least, most)))
    needed = 2 ** math.ceil(math.log2(math.ceil(len(x) / devices.count / lanes)))
    return devices.count * min(fitting, needed), lanes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _traced(setting: Setting, x: jax.ShapeDtypeStruct) -> tuple[Setting, int]:
    """`setting` with its `trace`, and the number of classes."""

    def logits(setting: Setting, x: jax.Array) -> jax.Array:
        return infer(setting.apply_fn, setting.params, x, setting.key if setting.stochastic else None)

    jaxpr, out = jax.make_jaxpr(logits, return_shape=True)(setting, x)
    trace = digest([re.sub(r"0x\w+", "", str(jaxpr)), jaxpr.consts])
    return dataclasses.replace(setting, trace=trace), out.shape[1]


@contextlib.contextmanager
def _saving(
    folder: str | os.PathLike[str] | None, board: Scoreboard, batches: Batches, searches: Sequence[Any], points: bool
) -> Iterator[Callable[[], None]]:
    """Restores `board` from the folder, and gives the function that saves it there."""
    if folder is None:
        yield board.unsaved.clear
        return
    setting, path = batches.setting, as_path(folder)
    identity = digest([setting, setting.others, setting.norm, setting.stochastic, batches.x, batches.y, *searches])
    platform = f"{batches.devices.platform} {jax.default_matmul_precision.value}"
    record = Record(path, identity, *batches.signature(), platform, points)

    def save() -> None:
        hosts.on_first(functools.partial(record.save, board))
        board.unsaved.clear()

    with locked(path, "folder"):
        record.restore(board)
        yield save
