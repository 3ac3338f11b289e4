"""A run of `train` that is ready to start: its sizes, its optimizer, its step and its first state."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr import data, optim, privacy
from robustlr._tree import PyTree, replace_leaves
from robustlr.compression import factorize
from robustlr.data import for_pixels
from robustlr.models import (
    READER_VERSION,
    Network,
    TextModel,
)
from robustlr.objectives import Objective
from robustlr.options import Config
from robustlr.runtime import Devices
from robustlr.store import RunPlan, purpose_key
from robustlr.tasks import Task, data_digest, readable, row_digests, training_size
from robustlr.training import _frozen
from robustlr.training._adversarial import make_objective
from robustlr.training._baselines import baseline_optimizer, with_orthonormal_bases
from robustlr.training._distillation import Distillation
from robustlr.training._earlier_run import EarlierRun
from robustlr.training._optimizers import inner_optimizer
from robustlr.training._private import make_private_step
from robustlr.training._step import Forward, Tally, TrainState, make_step
from robustlr.weights import (
    Factors,
    Layer,
    Layout,
    Ranks,
    Usage,
    describe,
    factored,
    factors_in,
    initialize,
    kernels,
    plan,
    unstack,
)

_PURPOSES = "model", "factors", "steps", "attacks", "monitor"
_CALIBRATION_EXAMPLES = 512
_CALIBRATION_ENTRIES = 2**23  # Fewer examples of large images, which bounds the memory.
_CALIBRATION_TOKENS = 2**13
_SHRINKING_SHARE = (
    0.5  # Under --compression, the model reaches its size after this share of the steps that adapt ranks.
)


@dataclasses.dataclass(frozen=True)
class Plan(RunPlan):
    """Everything that a run is made of. `config` has every choice made."""

    config: Config
    dataset: data.Dataset
    task: Task
    architecture: str
    network: Network
    usages: list[Usage]
    devices: Devices
    frozen: frozenset[str] = frozenset()
    warm_start: EarlierRun | None = None
    teacher: EarlierRun | None = None
    ledger: privacy.Ledger | None = None
    product: str = "model"
    factorised: frozenset[str] | None = None  # The kernels, where a checkpoint and not the default rule decides them.
    text: TextModel | None = None

    @functools.cached_property
    def adaptive(self) -> dict[str, Ranks]:
        """The starting ranks of the kernels that are trained as factors."""
        return {layer.path: layer.rank for layer in self.layers() if layer.rank and layer.path not in self.frozen}

    @property
    def low_rank(self) -> bool:
        return bool(self.adaptive)

    @property
    def cycles(self) -> bool:
        """Whether `dlrt` trains the factors. The baselines give their bases gradients on every step."""
        return self.low_rank and self.config.adapts_ranks

    @functools.cached_property
    def training_size(self) -> int:
        """The rows to train on or, where a budget protects them, the people."""
        return training_size(self.dataset, self.config)

    @property
    def steps_per_epoch(self) -> int:
        return self.training_size // self.config.batch_size

    @property
    def steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def replays(self) -> int:
        """The steps on each batch. An epoch keeps its number of steps, and so sees that much less of the data."""
        return self.config.adversarial_steps if self.config.adversarial == "free" else 1

    @property
    def adaptive_steps(self) -> int:
        """The steps before bases and ranks are fixed."""
        return self.steps - int(self.config.settle * self.steps) if self.cycles else 0

    @property
    def dense_parameters(self) -> int:
        return sum(math.prod(usage.shape) for usage in self.usages)

    def key(self, purpose: str) -> jax.Array:
        return purpose_key(self.config.seed, _PURPOSES, purpose)

    def describe(self) -> dict[str, Any]:
        dataset = self.dataset
        return {
            "architecture": self.architecture,
            "reading": self.warm_start.description["reading"] if self.warm_start and self.text else READER_VERSION,
            "model_seed": self.warm_start.description["model_seed"] if self.warm_start else self.config.seed,
            "data": {
                "sha256": data_digest(dataset, self.config),
                "input_shape": dataset.input_shape,
                "bounds": dataset.bounds,
                "preprocessing": dataset.preprocessing or for_pixels(dataset.input_shape, dataset.bounds),
                **self.task.facts(),
            },
            "earlier_runs_sha256": {run.option: run.digest for run in (self.warm_start, self.teacher) if run},
        }

    def private_rows(self) -> Iterator[bytes]:
        return row_digests(self.dataset.train)

    def rewritten(self, fn: Callable[..., Any], convolutions: str = "auto") -> Callable[..., Any]:
        dtype = None if self.config.precision == "float32" else self.config.precision
        return factored(fn, convolutions=convolutions, compute_dtype=dtype)

    def layers(self, ranks: dict[str, Any] | None = None) -> list[Layer]:
        """The kernels at their starting ranks, or at `ranks`."""
        usages, earlier = kernels(self.usages), self._earlier_factors()
        if not self.config.has_factors:
            return [describe(usage, reason="the method is dense") for usage in usages.values()]

        def decide(layer: Layer) -> Layer:
            usage, frozen = usages[layer.path], layer.path in self.frozen
            if frozen or self.config.rank is None:
                reason = layer.reason or ("it is frozen" if frozen else "it is dense in the warm start")
                kept: Any = earlier[layer.path].S.shape[-2:] if layer.path in earlier else None
                layer = describe(usage, kept) if kept else describe(usage, reason=reason)
            elif layer.path in earlier and not layer.rank:  # The default rule would make it dense again.
                rows, columns = earlier[layer.path].S.shape[-2:]
                layer = describe(usage, (min(rows, self.config.rank), min(columns, self.config.rank)))
            return describe(usage, tuple(ranks[layer.path])) if ranks and layer.rank and not frozen else layer

        where = None if (paths := self.factorised) is None else lambda layer: layer.path in paths
        return list(map(decide, plan(self.usages, self.config.rank, where)))

    def resuming(self, factorised: frozenset[str] | None) -> "Plan":
        """The plan for a checkpoint with these kernels factorised."""
        if factorised is None or factorised == {layer.path for layer in self.layers() if layer.rank}:
            return self
        return dataclasses.replace(self, factorised=factorised)

    def parameters(self, layers: list[Layer]) -> int:
        """The size of the whole model with these layers."""
        return self.dense_parameters - sum(layer.dense_parameters - layer.parameters for layer in layers)

    def objective(self) -> Objective | None:
        loss = (self.distillation or self.task).loss
        return make_objective(self.config, self.steps, self.dataset.bounds, loss) if self.config.adversarial else None

    @functools.cached_property
    def distillation(self) -> Distillation | None:
        if self.teacher is None:
            return None
        model = self.teacher.params, self.teacher.network.state, self.rewritten(self.teacher.network.infer)
        return Distillation(*model, self.config.teacher_share, self.config.temperature, self.task)

    def step(self, ledger: privacy.Ledger | None = None) -> Callable[..., TrainState]:
        network = self.network
        draw = network.draw or (lambda params, state, x, key: network.infer(params, state, x))
        infer = self.rewritten(draw, "patches" if ledger else "auto")

        def prepared(forward: Forward) -> Forward:
            return _frozen.holding(forward) if self.frozen else forward

        inferring = prepared(lambda params, state, x, key: (infer(params, state, x, key), state))
        if ledger:
            config = self.config
            step = make_private_step(
                inferring,
                self.optimizer(),
                self.task,
                config,
                ledger.accounts[0],
                self.devices,
                clip=config.clip,
                batch_size=config.batch_size,
                augmentation=config.augment,
            )
        else:
            step = make_step(
                prepared(self.rewritten(network.train)),
                self.optimizer(),
                self.task,
                augmentation=self.config.augment,
                objective=self.objective(),
                # In float32: a penalty is a small difference of large losses.
                penalty_fn=prepared(factored(network.steady)),
                attack_fn=inferring if self.config.adversarial_mode == "inference" else None,
                replays=self.replays,
                rho=self.config.batch_adversary,
                distillation=self.devices.place(self.distillation),
                keep=self.devices.keep,
            )
        return _frozen.around(step, self.frozen) if self.frozen else step

    def optimizer(self) -> optax.GradientTransformation:
        """It is for the parameters that are not frozen."""
        rule, scale = self._rule(), self.config.kernel_scale
        return optim.relative(rule, scale=scale, outputs=self._outputs_of_kernels()) if scale else rule

    def _outputs_of_kernels(self) -> dict[str, int]:
        """Those that are trained, but for tables and the last kernel, which may be new. A dense stack is one kernel."""
        usages, outputs = list(kernels(self.usages).values()), collections.Counter[str]()
        last = usages[-1].path if usages and not usages[-1].stack else None
        for usage in usages:
            if usage.path in self.adaptive:
                outputs[usage.path] += usage.layout.n_out
            elif not (usage.is_table or "gather" in usage.other_uses or usage.path in (last, *self.frozen)):
                outputs[usage.whole] += usage.layout.n_out
        return outputs

    def _rule(self) -> optax.GradientTransformation:
        config, layers = self.config, self.layers()
        inner = functools.partial(
            inner_optimizer, config, self.steps, hidden=self._hidden_kernels(), private=bool(config.epsilon)
        )
        if config.has_factors and not self.low_rank:
            return inner()
        if not self.cycles:
            plain = [path for path, usage in kernels(self.usages).items() if not usage.obstacle]
            return baseline_optimizer(config, inner, plain)
        compression = None
        if config.compression is not None:
            first = min(1 - self.parameters(layers) / self.dense_parameters, config.compression)
            first, last = (self._share_of_trained(share) for share in (first, config.compression))
            span = int(_SHRINKING_SHARE * self.adaptive_steps)
            compression = optax.linear_schedule(first, last, span) if span else last
        whole = {usage.path for usage in self.usages} - self.frozen
        ends = [layer.path for layer in (layers[0], layers[-1]) if not layer.rank and layer.path in whole]
        return optim.dlrt(
            inner(),
            beta=config.beta,
            tolerance=config.tolerance,
            compression=compression,
            coefficient_steps=config.coefficient_steps,
            moments=config.moments,
            idle_pass=config.idle_pass,
            align=False,
            also_regularize=ends if config.regularize_ends else (),
        )

    def compacted(self, state: TrainState) -> PyTree:
        """The parameters for inference."""
        if self.cycles:
            return optim.compact(state.params, state.optimizer_state)
        if not self.low_rank:
            return state.params
        params = with_orthonormal_bases(state.params, frozenset(self.adaptive))
        if not self.config.truncates:
            return params
        share = None if self.config.compression is None else self._share_of_trained(self.config.compression)
        pruner = optim.dlrt(optax.identity(), tolerance=self.config.tolerance, compression=share, align=False)
        return optim.compact(params, pruner.init(_frozen.partition(params, self.frozen)[0]))

    def first_state(self) -> TrainState:
        model = self.devices.place((self._first_params(self.config.start), self.network.state))
        return jax.jit(lambda model: self.devices.keep(self._state_of(*model)))(model)

    def state_template(self) -> TrainState:
        """The structure of the state, for restoring a checkpoint into."""
        return jax.eval_shape(lambda: self._state_of(self._first_params("scratch"), self.network.state))

    def empty_tally(self) -> Tally:
        return Tally.empty(penalty=self.config.penalty is not None)

    def _hidden_kernels(self) -> set[str]:
        """The factorised ones, and all but the last of those that are plain arrays with their outputs last."""
        usages = list(kernels(self.usages).values())[:-1]
        plain = (u for u in usages if not (u.obstacle or u.stack) and u.layout == Layout.standard(u.shape))
        return {usage.path for usage in plain} | self.adaptive.keys()

    def _state_of(self, params: PyTree, model_state: PyTree) -> TrainState:
        objective, batch = self.objective(), jnp.zeros((self.config.batch_size, *self.dataset.input_shape), "float32")
        objective_state = objective.init(batch) if objective else None
        optimizer_state = self.optimizer().init(_frozen.partition(params, self.frozen)[0])
        return TrainState(params, model_state, optimizer_state, self.empty_tally(), objective_state)

    def _first_params(self, start: str | None) -> PyTree:
        params = self._factorized(start) if self.low_rank else self.network.params
        kept = {path: w for path, w in self._earlier_factors().items() if path in self.frozen}
        return replace_leaves(unstack(params, map(kernels(self.usages).__getitem__, kept)), kept) if kept else params

    def _factorized(self, start: str | None) -> PyTree:
        network, train, ranks = self.network, readable(self.dataset, self.config).train, self.adaptive
        calibration = _calibration(train, self.config.seed) if start == "calibration" else None
        example = train.take(slice(1)).inputs() if calibration is None else calibration[:1]
        model = network.infer, network.params, network.state, example
        chosen: dict[str, Any] = {"rank": lambda layer: ranks[layer.path], "where": lambda layer: layer.path in ranks}
        chosen |= {} if self.cycles else {"capacity": chosen["rank"]}
        if start == "scratch":
            return initialize(self.key("factors"), *model, **chosen)
        return factorize(*model, **chosen, calibration=calibration)

    def _earlier_factors(self) -> dict[str, Factors]:
        return factors_in(self.warm_start.params) if self.warm_start and self.config.has_factors else {}

    def _share_of_trained(self, share: float) -> float:
        """The share of the trained parameters to remove, so that the whole model loses `share` of all."""
        trained = sum(math.prod(usage.shape) for usage in self.usages if usage.path not in self.frozen)
        saved = sum(layer.dense_parameters - layer.parameters for layer in self.layers() if layer.path in self.frozen)
        return max(share - saved / self.dense_parameters, 0) * (self.dense_parameters / trained)


def _calibration(train: data.Split, seed: int) -> np.ndarray:
    rows = np.random.default_rng(seed).permutation(len(train))[:_CALIBRATION_EXAMPLES]
    if not data.is_text(train.x):
        return train.take(rows[: max(_CALIBRATION_ENTRIES // train.x[0].size, 32)]).inputs()
    lengths = data.text_lengths(train.x[rows])
    count = max(int(np.count_nonzero(np.cumsum(lengths) <= _CALIBRATION_TOKENS)), 1)
    return train.x[rows[:count], : max(lengths[:count].max(), 1)]
