"""FeDLRT (Schotthöfer and Laiu, 2024): federated rank-adaptive training on bases that all clients share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_choice, check_number, check_trainable
from robustlr._tree import PyTree, named_leaves
from robustlr.federated._aggregation import Updates, gathered, mean
from robustlr.federated._message import Gradient, Message, descend, restricted
from robustlr.optim import Limits, augment, mask, plan_truncation, rotate
from robustlr.privacy import ExampleLoss
from robustlr.regularizers import spectral
from robustlr.weights import (
    Factors,
    Leaves,
    active_ranks,
    combine,
    default_min_rank,
    factors_in,
    layout_of,
    plain_leaves,
)

CORRECTIONS = "none", "simplified", "full"


class FeDLRT:
    """Federated training of `LowRank` and `Tucker` weights. It has the methods of `Federation`.

    A round has several exchanges. Clients first send the bases' gradients, and the server augments the bases. Clients
    then train the cores, and the server averages and truncates them. As the bases are shared, the mean of the cores
    gives the mean of the kernels.

    Args:
        beta: The weight of RobustDLRT's regulariser.
        tolerance: The share of a core's norm that truncation may drop. Ranks never exceed their start.
        correction: Against clients' drift, each step adds the mean gradient at the round's start less the client's
            own. `"full"` takes a third exchange; `"simplified"` uses the first, and so corrects only the old block.
        also: A regular expression for plain parameters that are trained and averaged too.

    Examples:
        >>> federation = robustlr.federated.FeDLRT(correction="full")
        >>> params, message = federation.init({"kernel": robustlr.LowRank(jnp.eye(4, 2), jnp.eye(2), jnp.eye(3, 2))})
        >>> sorted(message.arrays)
        ['kernel/S', 'kernel/U', 'kernel/V', 'kernel/ranks']
        >>> federation.exchanges(steps=5)  # A client's gradients for the bases, the correction and the cores.
        (1, 1, 5)

    References:
        Schotthöfer and Laiu, "Federated Dynamical Low-Rank Training with Global Loss Convergence Guarantees", 2024,
        arXiv 2406.17887. This is our reconstruction, from the abstract and reviews. The regulariser is our addition.
    """

    def __init__(
        self, *, beta: float = 0.0, tolerance: float = 0.1, correction: str = "none", also: str | None = None
    ) -> None:
        check_number("beta", beta)
        check_number("tolerance", tolerance, below=1)
        check_choice("correction", correction, CORRECTIONS)
        self._beta, self._tolerance, self._correction, self._also = beta, tolerance, correction, also
        self._phases = ("bases", "correction", "cores") if correction == "full" else ("bases", "cores")

    def init(self, params: PyTree) -> tuple[PyTree, Message]:
        """The common start and the first message, from what `factorize` or `initialize` returned."""
        check_trainable(params)
        if not (weights := factors_in(params)):
            raise ValueError("params have no factorised kernel. Use robustlr.factorize; for adapters, use Federation.")
        ranks = {path: active_ranks(weight) for path, weight in weights.items()}
        return params, Message(_packed(weights, ranks) | plain_leaves(params, self._also), jnp.zeros((), jnp.int32))

    def exchanges(self, steps: int) -> tuple[int, ...]:
        """The gradients that a client computes in each exchange of a round: what a ledger must be charged."""
        return tuple(steps if phase == "cores" else 1 for phase in self._phases)

    def model(self, params: PyTree, message: Message) -> PyTree:
        """The parameters that `message` describes."""
        leaves = named_leaves(params)
        return combine(params, {path: array for path, array in message.arrays.items() if path in leaves})

    def requested(self, params: PyTree, message: Message) -> Leaves:
        """The arrays that `message` asks clients to train or differentiate. An update has their paths and shapes."""
        return self._requested(self.model(params, message), message)

    def client_step(
        self,
        key: jax.Array,
        params: PyTree,
        message: Message,
        loss_fn: ExampleLoss,
        gradient: Gradient,
        optimizer: optax.GradientTransformation,
        *,
        steps: int,
        previous: Leaves | None = None,
    ) -> tuple[Leaves, Any]:
        """As in `Federation`. With a correction, pass each update back as `previous` in the next exchange."""
        model = self.model(params, message)
        loss, trained, ranks = restricted(loss_fn, model), self._requested(model, message), _ranks(model, message)
        if self._phases[message.phase] != "cores":
            grads, info = gradient(key, loss, trained)
            return grads, jax.tree.map(lambda x: jnp.asarray(x)[None], info)
        if previous is None and self._correction != "none":
            raise ValueError("The correction needs previous: this client's update in the exchange before.")

        def corrected(key: jax.Array, trained: Leaves) -> tuple[Leaves, Any]:
            grads, info = gradient(key, loss, trained)
            for path in ranks:
                core = f"{path}/S"
                grads[core] += self._beta * jax.grad(spectral)(trained[core], rank=ranks[path])
                if previous is not None and self._correction != "none":
                    drift = message.arrays[f"{path}/gradient"] - previous[core]
                    grads[core] += mask(drift, message.arrays[f"{path}/corrected"])
                grads[core] = mask(grads[core], ranks[path])
            return grads, info

        return descend(key, corrected, trained, optimizer, steps)

    def server_step(
        self, key: jax.Array, params: PyTree, message: Message, updates: Updates, weights: Any = None
    ) -> Message:
        """As in `Federation`. The same clients take part in all exchanges of a round."""
        model, phase = self.model(params, message), self._phases[message.phase]
        requested = self._requested(model, message)
        idle = requested if phase == "cores" else optax.tree.zeros_like(requested)  # Other phases send gradients.
        stacked, weights, heard = gathered(updates, weights, idle)
        means = {path: mean(arrays, weights) for path, arrays in stacked.items()}
        factors, ranks = factors_in(model), _ranks(model, message)
        if phase == "cores":
            model = combine(model, means)
            # If no client was usable, drop nothing: repeated truncation without training would shrink the model.
            tolerance = jnp.where(heard, self._tolerance, 0)
            arrays = _truncated(params, factors_in(model), ranks, tolerance) | plain_leaves(model, self._also)
            return Message(arrays, message.round + 1)
        arrays = dict(message.arrays)
        if f"{next(iter(factors))}/S" in means:
            arrays |= {f"{path}/gradient": means[f"{path}/S"] for path in factors}
            arrays |= {f"{path}/corrected": ranks[path] for path in factors}
        if phase == "bases":
            directions = {p: dataclasses.replace(w, U=means[f"{p}/U"], V=means[f"{p}/V"]) for p, w in factors.items()}
            factors, ranks = augment(factors, directions, ranks)
        return Message(arrays | _packed(factors, ranks), message.round, message.phase + 1)

    def _requested(self, model: PyTree, message: Message) -> Leaves:
        phase = self._phases[message.phase]
        parts = "S" if phase != "bases" else "USV" if self._correction == "simplified" else "UV"
        leaves = {f"{path}/{part}": getattr(w, part) for path, w in factors_in(model).items() for part in parts}
        return leaves | (plain_leaves(model, self._also) if phase == "cores" else {})


def _truncated(start: PyTree, factors: dict[str, Factors], ranks: Leaves, tolerance: jax.Array) -> Leaves:
    limits = {}
    for path, weight in factors_in(start).items():
        highest = active_ranks(weight)
        lowest = jnp.minimum(default_min_rank(layout_of(weight)), highest)
        limits[path] = Limits(lowest, highest, jnp.array(weight.S.shape[-2:]))
    factors = {path: dataclasses.replace(w, S=mask(w.S, ranks[path])) for path, w in factors.items()}
    rotations = plan_truncation(factors, ranks, limits, tolerance, None)
    kept = {path: rotation.ranks for path, rotation in rotations.items()}
    return _packed(rotate(factors, rotations), kept)


def _packed(factors: dict[str, Factors], ranks: Leaves) -> Leaves:
    arrays = {f"{path}/{part}": getattr(w, part) for path, w in factors.items() for part in "USV"}
    return arrays | {f"{path}/ranks": pair for path, pair in ranks.items()}


def _ranks(model: PyTree, message: Message) -> Leaves:
    return {path: message.arrays[f"{path}/ranks"] for path in factors_in(model)}
