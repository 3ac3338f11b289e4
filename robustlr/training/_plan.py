"""Turns options into a run that is ready to start. Every mistake in them is found here, before any long work."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr import data, optim, privacy
from robustlr._checks import draws_noise
from robustlr._tree import PyTree
from robustlr.data._dataset import channel_statistics, public_view
from robustlr.models._pretrained import find_checkpoint
from robustlr.models._zoo import is_pretrained
from robustlr.objectives import Objective
from robustlr.training import _network
from robustlr.training._adversarial import make_objective
from robustlr.training._config import Config, default_model, with_defaults
from robustlr.training._devices import Devices
from robustlr.training._guarantee import plan_ledger
from robustlr.training._optimizers import inner_optimizer
from robustlr.training._private import load_data, make_private_step
from robustlr.training._second_order import DEFAULTS as SECOND_ORDER
from robustlr.training._step import Tally, TrainState, make_step
from robustlr.weights._factored import factored
from robustlr.weights._factorize import factorize, initialize
from robustlr.weights._layers import Layer, describe, plan
from robustlr.weights._lowrank import default_min_rank
from robustlr.weights._survey import Usage, survey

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
    network: _network.Network
    usages: list[Usage]
    devices: Devices

    @property
    def low_rank(self) -> bool:
        return self.config.method != "dense"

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
        return self.steps - int(self.config.settle * self.steps) if self.low_rank else 0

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
        if not self.low_rank:
            return [describe(usage, reason="the method is dense") for usage in self.usages if usage.is_kernel]
        usages = {usage.path: usage for usage in self.usages}
        return [
            describe(usages[layer.path], tuple(ranks[layer.path])) if ranks and layer.rank else layer
            for layer in plan(self.usages, self.config.rank, None)
        ]

    def parameters(self, layers: list[Layer]) -> int:
        """The size of the whole model with these layers."""
        return self.dense_parameters - sum(layer.dense_parameters - layer.parameters for layer in layers)

    def objective(self) -> Objective | None:
        return make_objective(self.config, self.steps, self.dataset.bounds) if self.config.adversarial else None

    def ledger(self) -> privacy.Ledger | None:
        return plan_ledger(self.config, [self.config.batch_size / len(self.dataset.train)], [self.steps])

    def step(self, ledger: privacy.Ledger | None = None) -> Callable[..., TrainState]:
        if ledger:
            infer = self.rewritten(self.network.infer, convolutions="patches")
            return make_private_step(infer, self.optimizer(), self.config, ledger.accounts[0], self.devices)
        network, infer = self.network, self.rewritten(self.network.infer)
        in_inference = self.config.adversarial_mode == "inference"
        return make_step(
            self.rewritten(network.train),
            self.optimizer(),
            augmentation=self.config.augment,
            objective=self.objective(),
            penalty_fn=factored(network.steady),  # In float32: a penalty is a small difference of large losses.
            attack_fn=(lambda params, state, x, key: (infer(params, state, x), state)) if in_inference else None,
            replays=self.replays,
            rho=self.config.batch_adversary,
            sharding=self.devices.replicated,
        )

    def optimizer(self) -> optax.GradientTransformation:
        config, inner = self.config, inner_optimizer(self.config, self.steps)
        if not self.low_rank:
            return inner
        layers = self.layers()
        compression = None
        if config.compression is not None:
            first = min(1 - self.parameters(layers) / self.dense_parameters, config.compression)
            span = int(_SHRINKING_SHARE * self.adaptive_steps)
            compression = optax.linear_schedule(first, config.compression, span) if span else config.compression
        ends = [layer.path for layer in (layers[0], layers[-1]) if layer.rank is None]
        return optim.dlrt(
            inner,
            beta=config.beta,
            tolerance=config.tolerance,
            compression=compression,
            coefficient_steps=config.coefficient_steps,
            moments=config.moments,
            idle_pass=config.idle_pass,
            also_regularize=ends if config.regularize_ends else (),
        )

    def first_state(self) -> TrainState:
        params = self._first_params(self.config.start)
        return jax.jit(self._state_of)(params, self.network.state)

    def state_template(self) -> TrainState:
        """The structure of the state, for restoring a checkpoint into."""
        return jax.eval_shape(lambda: self._state_of(self._first_params("scratch"), self.network.state))

    def empty_tally(self) -> Tally:
        return Tally.empty(penalty=self.config.penalty is not None)

    def _state_of(self, params: PyTree, model_state: PyTree) -> TrainState:
        objective, batch = self.objective(), jnp.zeros((self.config.batch_size, *self.dataset.input_shape), "float32")
        objective_state = objective.init(batch) if objective else None
        return TrainState(params, model_state, self.optimizer().init(params), self.empty_tally(), objective_state)

    def _first_params(self, start: str | None) -> PyTree:
        network, train = self.network, _readable(self.config, self.dataset)
        if not self.low_rank:
            return network.params
        model = network.infer, network.params, network.state, train.take(slice(1)).inputs()
        if start == "scratch":
            return initialize(self.key("factors"), *model, rank=self.config.rank)
        calibration = None
        if start == "calibration":
            count = np.clip(_CALIBRATION_ENTRIES // train.x[0].size, 32, _CALIBRATION_EXAMPLES)
            calibration = train.take(np.random.default_rng(self.config.seed).permutation(len(train))[:count]).inputs()
        return factorize(*model, rank=self.config.rank, calibration=calibration)


def make_plan(config: Config) -> Plan:
    pretrained = config.model is not None and not _network.is_import_path(config.model) and is_pretrained(config.model)
    checkpoint = find_checkpoint(config.model) if config.model and pretrained else None
    dataset = load_data(config.data, dataclasses.asdict(config))
    if pretrained and dataset.bounds is None:
        raise ValueError(f"model {config.model!r} needs images with pixels in [0, 1], or whole numbers up to 255.")
    name = config.model or default_model(dataset)
    config = with_defaults(dataclasses.replace(config, model=name), dataset, pretrained=pretrained)
    devices = Devices()
    if config.batch_size and config.batch_size % devices.count:
        raise ValueError(f"--batch-size must be a multiple of the {devices.count} devices, got {config.batch_size}.")

    mean, std = channel_statistics(_readable(config, dataset))
    network = _network.build(
        _key(config.seed, "model"),
        name,
        dataset.input_shape,
        len(dataset.classes),
        solver=_network.solver_options(dataclasses.asdict(config)),
        mean=mean,
        std=std,
        width=config.width,
    )
    pair = dataset.train.take(slice(2)).inputs()  # The shape at which the training mode has been traced.
    if config.penalty and draws_noise(network.steady, network.params, network.state, pair, _key(0, "steps")):
        raise ValueError(
            "The model draws noise other than Flax's dropout in training, which --penalty would count as curvature. "
            "Remove that noise, or leave out --penalty."
        )
    usages = survey(network.infer, network.params, (network.state, pair[:1]))
    result = Plan(config, dataset, checkpoint.architecture if checkpoint else name, network, usages, devices)
    if config.compression is not None:
        result = _reaching_compression(result)
    if result.low_rank and not any(layer.rank for layer in result.layers()):
        reasons = "; ".join(f"{layer.path}: {layer.reason}" for layer in result.layers()[:4])
        raise ValueError(f"No kernel of the model can be factorised ({reasons}). Lower --rank, or use --method dense.")
    result.ledger()  # Refuses a budget that cannot be met.
    if config.optimizer in SECOND_ORDER:
        result.state_template()  # Refuses constants and masks that make no game.
    return result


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
    return max(feasible, key=lambda candidate: min(run.parameters(candidate.layers()), _ROOM_TO_CHOOSE * budget))


def _smallest(run: Plan) -> int:
    floors = {usage.path: default_min_rank(usage.layout) for usage in run.usages if usage.is_kernel}
    least = {layer.path: [min(r, floors[layer.path]) for r in layer.rank] for layer in run.layers() if layer.rank}
    return run.parameters(run.layers(least))


def _key(seed: int, purpose: str) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), _PURPOSES.index(purpose))
