"""The compiled programs of an evaluation. Each takes batches of one size, divided among the local devices."""

import collections
import concurrent.futures
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._compile import GPU_OPTIONS, jit
from robustlr._tree import PyTree, is_array
from robustlr.attacks import (
    LABELS,
    ApplyFn,
    AttackResult,
    Bounds,
    Diagnostics,
    Problem,
    examine,
    is_correct,
    negative_margin,
    noise_key,
    pose,
    run_keys,
)
from robustlr.runtime import Devices

# On a CPU, LLVM's higher levels take longer to compile these loops, and run them no faster.
_COMPILER_OPTIONS: dict[str, Any] = {"cpu": {"xla_backend_optimization_level": 1}, "gpu": GPU_OPTIONS}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setting:
    """All that attacks take but the examples. New arrays, keys and radii compile nothing new.

    Attributes:
        arrays, others, structure: The parameters' array leaves, their other leaves, and their tree.
        trace: A digest of what `apply_fn` computes now. A function that closes over a module would otherwise go on
            meaning that module's first weights and mode.
    """

    key: jax.Array
    arrays: list[Any]
    eps: Any
    bounds: Bounds
    apply_fn: ApplyFn = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    norm: str = dataclasses.field(metadata={"static": True})
    stochastic: bool = dataclasses.field(metadata={"static": True})
    trace: str = dataclasses.field(default="", metadata={"static": True})

    @classmethod
    def of(cls, key: jax.Array, apply_fn: ApplyFn, params: PyTree, eps: Any, bounds: Bounds, **rest: Any) -> "Setting":
        if not callable(apply_fn):
            raise TypeError(f"apply_fn must be a function of (params, x), got {type(apply_fn).__name__}.")
        leaves, structure = jax.tree.flatten(params)
        arrays = [leaf if is_array(leaf) else None for leaf in leaves]
        others = tuple(None if is_array(leaf) else leaf for leaf in leaves)
        box = bounds and (np.asarray(bounds[0], float), np.asarray(bounds[1], float))
        if not inspect.isroutine(apply_fn):  # A callable object may not be hashable, but its bound method is.
            apply_fn = apply_fn.__call__  # type: ignore[operator]
        return cls(key, arrays, np.float64(eps), box, apply_fn, structure, others, **rest)

    @property
    def params(self) -> PyTree:
        leaves = (other if array is None else array for array, other in zip(self.arrays, self.others, strict=True))
        return jax.tree.unflatten(self.structure, leaves)

    def pose(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Problem:
        return pose(key, self.apply_fn, self.params, x, y, self.norm, self.eps, self.bounds, self.stochastic)


@dataclasses.dataclass(frozen=True)
class Function:
    """Any function with the attacks' calling convention, as a stage of one run."""

    attack: Callable[..., AttackResult]
    name: str
    chained = False

    def runs(self, classes: int) -> int:
        return 1

    def passes(self, classes: int) -> int:
        return 1  # Unknown.

    def alone(self, setting: Setting, key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Attacks one example, so that its draws are its own. `vmap` makes a batch of them again."""
        options = {name: getattr(setting, name) for name in ("norm", "eps", "bounds", "stochastic")}
        result = self.attack(key, setting.apply_fn, setting.params, x[None], y[None], **options)
        return result.adversarial[0], result.nonfinite_gradients[0]


def as_stages(ensemble: Any) -> Any:
    """A list's functions as stages, named after them: `pgd`, `pgd-2`, and so on."""
    if not isinstance(ensemble, list | tuple):
        return ensemble
    stages, counts = list(ensemble), collections.Counter(stage for stage in ensemble if isinstance(stage, str))
    for place, stage in enumerate(ensemble):
        if callable(stage):
            function = stage.func if isinstance(stage, functools.partial) else stage
            name = getattr(function, "__name__", type(function).__name__).strip("<_>").replace("_", "-")
            if name in LABELS.values():
                raise ValueError(f"A stage of ensemble cannot be called {name!r}. Name the ensemble, or its stages.")
            counts[name] += 1
            stages[place] = Function(stage, name if counts[name] == 1 else f"{name}-{counts[name]}")
    return stages


class Assignment(NamedTuple):
    """A batch of runs. Padding is not `active`."""

    number: jax.Array
    x: jax.Array
    y: jax.Array
    run: jax.Array
    start: jax.Array
    active: jax.Array


class Attempt(NamedTuple):
    point: Any
    broken: Any
    length: Any
    nonfinite: Any


@dataclasses.dataclass(frozen=True)
class Batches:
    """Runs the programs on up to `size` examples, given by index. Shorter batches are padded.

    Attributes:
        lanes: How many batches are attacked at once. A CPU's cores do far more with a batch each than by sharing
            every small operation of one batch.
    """

    setting: Setting
    x: np.ndarray
    y: np.ndarray
    size: int
    lanes: int
    devices: Devices

    def logits(self, index: np.ndarray) -> np.ndarray:
        _, x, y = self._examples(index)
        return self._unpad(_judge(self.setting, self.setting.key, x, y, x)[0], index)

    def signature(self) -> tuple[np.ndarray, np.ndarray]:
        """What tells this model from others, whatever the batch size: its logits and gradients near two inputs."""
        index = np.array([0, len(self.x) - 1])
        x = self.x[index].astype(np.promote_types(self.x.dtype, np.float32))
        noise = np.sin(np.arange(x.size, dtype=x.dtype)).reshape(x.shape)
        return jax.device_get(_signature(self.setting, x, self.y[index].astype(np.int32), noise))

    def examine(self, index: np.ndarray) -> tuple[np.ndarray, Diagnostics]:
        """Whether each clean example is classified correctly, and the checks on it."""
        return self._unpad(_examine(self.setting, *self._examples(index)), index)

    def attempt(self, search: Any, index: np.ndarray, run: np.ndarray, carried: dict[int, np.ndarray]) -> Attempt:
        """One run for each index, up to a batch in each lane, judged by a fresh forward pass."""
        parts = [slice(start, start + self.size) for start in range(0, len(index), self.size)]
        tasks = [self._task(index[part], run[part], carried) for part in parts]
        # Compiled here, since JAX's contexts, such as its precision, do not reach other threads.
        program = _search.lower(self.setting, search, tasks[0]).compile(_COMPILER_OPTIONS.get(self.devices.platform))
        with concurrent.futures.ThreadPoolExecutor(len(tasks)) as lanes:
            outcomes = list(lanes.map(lambda task: jax.block_until_ready(program(self.setting, task)), tasks))
        attempts = [self._verdict(task, *outcome) for task, outcome in zip(tasks, outcomes, strict=True)]
        return Attempt(*(np.concatenate(field)[: len(index)] for field in zip(*attempts, strict=True)))

    def _task(self, index: np.ndarray, run: np.ndarray, carried: dict[int, np.ndarray]) -> Assignment:
        numbers, x, y = self._examples(index)
        start = self._pad(np.stack([carried.get(i, self.x[i]) for i in index]).astype(x.dtype)) if carried else x
        return Assignment(numbers, x, y, self._pad(run), start, self.devices.spread(np.arange(self.size) < len(index)))

    def _verdict(self, task: Assignment, point: jax.Array, nonfinite: jax.Array, key: jax.Array | None) -> Attempt:
        point, key = self.devices.spread(point), self.devices.replicate(self.setting.key if key is None else key)
        _, broken, length = _judge(self.setting, key, task.x, task.y, point)
        return jax.device_get(Attempt(point, broken, length, nonfinite))

    def _examples(self, index: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
        x = self.x[index].astype(np.promote_types(self.x.dtype, np.float32))
        return self._pad(index.astype(np.int32)), self._pad(x), self._pad(self.y[index].astype(np.int32))

    def _pad(self, rows: np.ndarray) -> jax.Array:
        return self.devices.spread(rows[np.arange(self.size) % len(rows)])

    def _unpad(self, tree: Any, index: np.ndarray) -> Any:
        return jax.tree.map(lambda rows: np.asarray(rows)[: len(index)], tree)


@jit
def _examine(setting: Setting, index: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Diagnostics]:
    problem = setting.pose(jax.random.fold_in(setting.key, index.sum()), x, y)  # Fresh noise for each batch.
    return is_correct(problem.logits, y), examine(setting.key, problem, index)


@functools.partial(jax.jit, static_argnames="search")
def _search(setting: Setting, search: Any, task: Assignment) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The points, their counts of non-finite gradient entries, and a stochastic model's key for the verdict."""
    problem, keys = setting.pose(setting.key, task.x, task.y), run_keys(setting.key, search, task.number, task.run)
    if isinstance(search, Function):
        point, nonfinite = jax.vmap(functools.partial(search.alone, setting))(keys, task.x, task.y)
        point = problem.threat.project(point)  # Whatever it does, the figure stays an upper bound.
    else:
        point, _, nonfinite = search(problem, keys, task.run, task.start, task.active)
    return point, nonfinite, noise_key(problem, keys, -1)


@jit
def _judge(setting: Setting, key: jax.Array, x: jax.Array, y: jax.Array, point: jax.Array) -> tuple[Any, Any, Any]:
    problem = setting.pose(key, point, y)
    return problem.logits, jnp.logical_not(is_correct(problem.logits, y)), problem.threat.length(point - x)


@jit
def _signature(setting: Setting, x: jax.Array, y: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    problem = setting.pose(setting.key, x, y)
    point = problem.threat.project(x + problem.threat.eps * noise)
    probe = problem.probe(lambda logits: negative_margin(logits, y), point, setting.key)
    return probe.logits, probe.gradient
