"""Turns options into a run that is ready to start. Every mistake in them is found here, before any long work."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr import data, optim, privacy
from robustlr._checks import draws_noise
from robustlr._tree import PyTree, replace_leaves
from robustlr.data import channel_statistics, public_view
from robustlr.models import (
    Checkpoint,
    Network,
    build,
    find_checkpoint,
    is_import_path,
    is_pretrained,
    model_key,
    reading_of,
    solver_options,
)
from robustlr.objectives import Objective
from robustlr.options import MOST_STEPS
from robustlr.runtime import Devices
from robustlr.store import load_data, plan_ledger
from robustlr.tasks import default_model
from robustlr.training import _frozen, _methods
from robustlr.training._adversarial import make_objective
from robustlr.training._config import Config
from robustlr.training._defaults import with_defaults
from robustlr.training._distillation import Distillation
from robustlr.training._earlier_run import EarlierRun, read_earlier, read_warm_start
from robustlr.training._optimizers import inner_optimizer
from robustlr.training._private import make_private_step
from robustlr.training._second_order import DEFAULTS as SECOND_ORDER
from robustlr.training._step import Forward, Tally, TrainState, make_step
from robustlr.weights import (
    Factors,
    Layer,
    Layout,
    Ranks,
    Usage,
    default_min_rank,
    describe,
    factored,
    factorize,
    factors_in,
    initialize,
    kernels,
    plan,
    survey,
    unstack,
)

_PURPOSES = "model", "factors", "steps", "attacks", "monitor"
_CALIBRATION_EXAMPLES = 512
_CALIBRATION_ENTRIES = 2**23  # Fewer examples of large images, which bounds the memory.
_ROOM_TO_CHOOSE = 1.5  # Under --compression, the model starts at least this many times its final size.
_SHRINKING_SHARE = 0.5  # And reaches that size after this share of the steps that adapt ranks.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that a run is made of. `config` has every choice made."""

    config: Any
    dataset: data.Dataset
    architecture: str
    network: Network
    usages: list[Usage]
    devices: Devices
    frozen: frozenset[str] = frozenset()
    warm_start: EarlierRun | None = None
    teacher: EarlierRun | None = None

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
        return self.low_rank and self.config.method in _methods.ADAPTIVE

    @property
    def steps_per_epoch(self) -> int:
        return len(self.dataset.train) // self.config.batch_size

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
    def open(self) -> bool:
        """Whether figures of the training rows may be recorded."""
        return self.config.epsilon is None or bool(self.config.unsafe_diagnostics)

    @property
    def dense_parameters(self) -> int:
        return sum(math.prod(usage.shape) for usage in self.usages)

    def key(self, purpose: str) -> jax.Array:
        return _key(self.config.seed, purpose)

    def rewritten(self, fn: Callable[..., Any], convolutions: str = "auto") -> Callable[..., Any]:
        dtype = None if self.config.precision == "float32" else self.config.precision
        return factored(fn, convolutions=convolutions, compute_dtype=dtype)

    def layers(self, ranks: dict[str, Any] | None = None) -> list[Layer]:
        """The kernels at their starting ranks, or at `ranks`."""
        usages, earlier = kernels(self.usages), self._earlier_factors()
        if not _methods.has_factors(self.config.method):
            return [describe(usage, reason="the method is dense") for usage in usages.values()]

        def decide(layer: Layer) -> Layer:
            usage, frozen = usages[layer.path], layer.path in self.frozen
            if frozen or self.config.rank is None:
                reason = layer.reason or ("it is frozen" if frozen else "it is dense in the warm start")
                kept: Any = earlier[layer.path].S.shape[-2:] if layer.path in earlier else None
                layer = describe(usage, kept) if kept else describe(usage, reason=reason)
            return describe(usage, tuple(ranks[layer.path])) if ranks and layer.rank and not frozen else layer

        return list(map(decide, plan(self.usages, self.config.rank, None)))

    def parameters(self, layers: list[Layer]) -> int:
        """The size of the whole model with these layers."""
        return self.dense_parameters - sum(layer.dense_parameters - layer.parameters for layer in layers)

    def objective(self) -> Objective | None:
        loss = self.distillation.loss if self.distillation else None
        return make_objective(self.config, self.steps, self.dataset.bounds, loss) if self.config.adversarial else None

    @functools.cached_property
    def distillation(self) -> Distillation | None:
        if self.teacher is None:
            return None
        model = self.teacher.params, self.teacher.network.state, self.rewritten(self.teacher.network.infer)
        return Distillation(*model, self.config.teacher_share, self.config.temperature)

    def ledger(self) -> privacy.Ledger | None:
        return plan_ledger(self.config, [self.config.batch_size / len(self.dataset.train)], [self.steps])

    def step(self, ledger: privacy.Ledger | None = None) -> Callable[..., TrainState]:
        network = self.network
        draw = network.draw or (lambda params, state, x, key: network.infer(params, state, x))
        infer = self.rewritten(draw, "patches" if ledger else "auto")

        def prepared(forward: Forward) -> Forward:
            return _frozen.holding(forward) if self.frozen else forward

        inferring = prepared(lambda params, state, x, key: (infer(params, state, x, key), state))
        if ledger:
            step = make_private_step(inferring, self.optimizer(), self.config, ledger.accounts[0], self.devices)
        else:
            step = make_step(
                prepared(self.rewritten(network.train)),
                self.optimizer(),
                augmentation=self.config.augment,
                objective=self.objective(),
                # In float32: a penalty is a small difference of large losses.
                penalty_fn=prepared(factored(network.steady)),
                attack_fn=inferring if self.config.adversarial_mode == "inference" else None,
                replays=self.replays,
                rho=self.config.batch_adversary,
                distillation=self.devices.replicate(self.distillation),
                sharding=self.devices.replicated,
            )
        return _frozen.around(step, self.frozen) if self.frozen else step

    def optimizer(self) -> optax.GradientTransformation:
        """It is for the parameters that are not frozen."""
        config, layers, hidden = self.config, self.layers(), self._hidden_kernels()
        if _methods.has_factors(config.method) and not self.low_rank:
            return inner_optimizer(config, self.steps, hidden=hidden)
        if not self.cycles:
            plain = [path for path, usage in kernels(self.usages).items() if not usage.obstacle]
            return _methods.baseline_optimizer(config, self.steps, plain, hidden)
        compression = None
        if config.compression is not None:
            first = min(1 - self.parameters(layers) / self.dense_parameters, config.compression)
            first, last = (self._share_of_trained(share) for share in (first, config.compression))
            span = int(_SHRINKING_SHARE * self.adaptive_steps)
            compression = optax.linear_schedule(first, last, span) if span else last
        whole = {usage.path for usage in self.usages} - self.frozen
        ends = [layer.path for layer in (layers[0], layers[-1]) if not layer.rank and layer.path in whole]
        return optim.dlrt(
            inner_optimizer(config, self.steps, hidden=hidden),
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
        params = _methods.with_orthonormal_bases(state.params, frozenset(self.adaptive))
        if not _methods.truncates(self.config.method):
            return params
        share = None if self.config.compression is None else self._share_of_trained(self.config.compression)
        pruner = optim.dlrt(optax.identity(), tolerance=self.config.tolerance, compression=share, align=False)
        return optim.compact(params, pruner.init(_frozen.partition(params, self.frozen)[0]))

    def first_state(self) -> TrainState:
        params = self._first_params(self.config.start)
        return jax.jit(self._state_of)(params, self.network.state)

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
        return replace_leaves(unstack(params, kept), kept)

    def _factorized(self, start: str | None) -> PyTree:
        network, train, ranks = self.network, _readable(self.config, self.dataset), self.adaptive
        model = network.infer, network.params, network.state, train.take(slice(1)).inputs()
        chosen: dict[str, Any] = {"rank": lambda layer: ranks[layer.path], "where": lambda layer: layer.path in ranks}
        chosen |= {} if self.cycles else {"capacity": chosen["rank"]}
        if start == "scratch":
            return initialize(self.key("factors"), *model, **chosen)
        calibration = None
        if start == "calibration":
            count = np.clip(_CALIBRATION_ENTRIES // train.x[0].size, 32, _CALIBRATION_EXAMPLES)
            calibration = train.take(np.random.default_rng(self.config.seed).permutation(len(train))[:count]).inputs()
        return factorize(*model, **chosen, calibration=calibration)

    def _earlier_factors(self) -> dict[str, Factors]:
        return (
            factors_in(self.warm_start.params) if self.warm_start and _methods.has_factors(self.config.method) else {}
        )

    def _share_of_trained(self, share: float) -> float:
        """The share of the trained parameters to remove, so that the whole model loses `share` of all."""
        trained = sum(math.prod(usage.shape) for usage in self.usages if usage.path not in self.frozen)
        saved = sum(layer.dense_parameters - layer.parameters for layer in self.layers() if layer.path in self.frozen)
        return max(share - saved / self.dense_parameters, 0) * (self.dense_parameters / trained)


def make_plan(config: Config, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    config, warm = (config, None) if config.warm_start is None else read_warm_start(config)
    reading = reading_of(stored)
    # Before the data, which may be slow.
    checkpoint = _checkpoint(config.model, reading) if config.model and not warm else None
    teacher = None if config.teacher is None else read_earlier(config, "teacher")
    earlier_runs = [run for run in (warm, teacher) if run]
    if not stored and earlier_runs and earlier_runs[0].reads_alike(config):
        stored = earlier_runs[0].description  # Its model needs the inputs that it was trained on.
    dataset = load_data(config.data, dataclasses.asdict(config), stored)
    if not (name := config.model):
        try:
            checkpoint = _checkpoint(name := default_model(dataset, config.preset), reading)
        except ValueError as error:
            raise ValueError(f"{error} It is the default for photos; --model cnn needs no download.") from None
    if checkpoint and dataset.bounds is None:
        raise ValueError(f"model {name!r} needs images with pixels in [0, 1], or whole numbers up to 255.")
    for earlier in earlier_runs:
        earlier.check_suits(config, dataset)
    config = with_defaults(
        dataclasses.replace(config, model=name),
        dataset,
        pretrained=bool(checkpoint or warm),
        inherited=warm.defaults(config) if warm else None,
    )
    if (steps := config.epochs * (len(dataset.train) // (config.batch_size or 1))) > MOST_STEPS:
        raise ValueError(f"--epochs {config.epochs:,} makes {steps:,} steps, and a run may have {MOST_STEPS:,}.")
    devices = Devices()
    if config.batch_size and config.batch_size % devices.count:
        raise ValueError(f"--batch-size must be a multiple of the {devices.count} devices, got {config.batch_size}.")

    network = warm.network if warm else _new_network(config, name, dataset, reading)
    architecture = warm.description["architecture"] if warm else checkpoint.architecture if checkpoint else name
    pair = dataset.train.take(slice(2)).inputs()  # The shape at which the training mode has been traced.
    if config.penalty and draws_noise(network.steady, network.params, network.state, pair, _key(0, "steps")):
        raise ValueError(
            "The model draws noise other than Flax's dropout in training, which --penalty would count as curvature. "
            "Remove that noise, or leave out --penalty."
        )
    usages = survey(network.infer, network.params, (network.state, pair[:1]))
    frozen = _frozen.frozen_paths(config, [usage.path for usage in usages])
    _methods.check_kernels(config.method, kernels(usages).values())
    frozen |= {path for path, usage in kernels(usages).items() if usage.stack in frozen}
    result = Plan(config, dataset, architecture, network, usages, devices, frozen, warm, teacher)
    if config.compression is not None:
        result = _reaching_compression(result)
    if _methods.has_factors(config.method) and not (result.low_rank or frozen):
        reasons = "; ".join(f"{layer.path}: {layer.reason}" for layer in result.layers()[:4])
        raise ValueError(f"No kernel of the model can be factorised ({reasons}). Lower --rank, or use --method dense.")
    result.ledger()  # Refuses a budget that cannot be met.
    if config.optimizer in SECOND_ORDER or config.method in ("cayley", "projected"):
        result.state_template()  # Refuses constants that make no game, and masks that match nothing.
    return result


def _checkpoint(name: str, reading: int) -> Checkpoint | None:
    return find_checkpoint(name, reading) if not is_import_path(name) and is_pretrained(name) else None


def _new_network(config: Config, name: str, dataset: data.Dataset, reading: int) -> Network:
    mean, std = channel_statistics(_readable(config, dataset))
    return build(
        model_key(config.seed),
        name,
        dataset.input_shape,
        len(dataset.classes),
        solver=solver_options(dataclasses.asdict(config)),
        classes=dataset.classes,
        reading=reading,
        copies=2 if _methods.has_factors(config.method) else 5,  # With gradients and Adam's moments.
        mean=mean,
        std=std,
        width=config.width,
    )


def _readable(config: Config, dataset: data.Dataset) -> data.Split:
    """The examples that statistics and calibration may read."""
    return (public_view(dataset) if config.epsilon else dataset).train


def _reaching_compression(run: Plan) -> Plan:
    """`run` with a starting rank from which truncation can reach the size that was asked for."""
    budget = (1 - run.config.compression) * run.dense_parameters
    ranks = [run.config.rank] if run.config.rank else sorted({round(2 ** (quarter / 4)) for quarter in range(4, 45)})
    candidates = [dataclasses.replace(run, config=dataclasses.replace(run.config, rank=rank)) for rank in ranks]
    feasible = [candidate for candidate in candidates if _smallest(candidate) < budget]
    if not feasible:
        most = math.floor(1000 * (1 - min(map(_smallest, candidates)) / run.dense_parameters)) / 1000
        raise ValueError(
            f"--compression must be at most {most} for this model, whose dense layers and least ranks set a "
            f"floor; got {run.config.compression}." + (" A lower --rank may allow more." if run.config.rank else "")
        )
    if not _methods.truncates(run.config.method):
        return _largest_within(run, budget, max(candidate.config.rank for candidate in feasible))
    return max(feasible, key=lambda candidate: min(run.parameters(candidate.layers()), _ROOM_TO_CHOOSE * budget))


def _largest_within(run: Plan, budget: float, most: int) -> Plan:
    """`run` at the highest fixed rank that fits."""

    def at(rank: int) -> Plan:
        return dataclasses.replace(run, config=dataclasses.replace(run.config, rank=rank))

    rank = bisect.bisect(range(1, most + 1), budget, key=lambda rank: run.parameters(at(rank).layers()))
    return at(max(rank, 1))


def _smallest(run: Plan) -> int:
    floors = {path: default_min_rank(usage.layout) for path, usage in kernels(run.usages).items()}
    least = {layer.path: [min(r, floors[layer.path]) for r in layer.rank] for layer in run.layers() if layer.rank}
    return run.parameters(run.layers(least))


def _key(seed: int, purpose: str) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), _PURPOSES.index(purpose))
