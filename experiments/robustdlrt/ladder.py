"""Ways to train the same factors, from all at once to `dlrt`, in one loop that compiles once for all rates."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import robustlr
from robustlr import data, optim
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.models import Network
from robustlr.weights import active_ranks, factors_in, freeze_bases, is_structured, with_capacity

BATCH = 32
_WARMUP = 0.05
_CALIBRATION_EXAMPLES = 512


class Strengths(NamedTuple):
    """What may change without compiling again. A `scale` of 0 is the kernels' own."""

    rate: float = 3e-3
    scale: float = 0.0
    tolerance: float = 0.0
    beta: float = 0.0
    decay: float = 0.01


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the bases move: `trained` by Adam, that and made `orthonormal` again, `frozen`, or `augmented` by `dlrt`."""

    bases: str
    moments: str = "transport"
    align: bool = False
    cycle: int = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """Fine-tunes `network` from calibrated factors of that `rank`."""

    network: Network
    train: data.Split
    rank: int
    epochs: int

    @functools.cached_property
    def start(self) -> PyTree:
        network, x = self.network, self.train.sample(0, _CALIBRATION_EXAMPLES).inputs()
        return robustlr.factorize(network.infer, network.params, network.state, x[:1], rank=self.rank, calibration=x)

    def fit(self, rule: Rule, strengths: Strengths, settle: float, seed: int) -> tuple[PyTree, PyTree]:
        """The parameters, truncated, and the BatchNorm statistics. The last share `settle` of steps has fixed bases."""
        adapts, batches = rule.bases == "augmented", self._batches(seed, self.epochs)
        params, rest = self.start if adapts else self._without_room(self.start), self.network.state
        state: Any = _first_state(rule, strengths._replace(scale=strengths.scale or 1.0), params)
        if not strengths.scale:
            state = state._replace(units=jax.tree.map(jnp.ones_like, state.units))
        adaptive_steps = len(batches) - int(settle * len(batches))
        for index, batch in enumerate(batches):
            settled = index >= adaptive_steps
            with_bases = index % rule.cycle == 0 and not settled if adapts else rule.bases != "frozen"
            grads, rest = self._gradient(params, rest, batch.inputs(), batch.y, with_bases)
            params, state = _update(rule, len(batches), settled, strengths, params, state, grads)
            if adapts and index + 1 == adaptive_steps:
                params, state = optim.end_cycle(params, state)
        return params, rest

    def statistics(self, params: PyTree, rest: PyTree) -> PyTree:
        """BatchNorm's, after one more pass over the data at these parameters."""
        for batch in self._batches(0, 1):
            rest = self._gradient(params, rest, batch.inputs(), batch.y, False)[1]
        return rest

    def movement(self, params: PyTree) -> float:
        """How far the median kernel is from its start, as a share of that one's norm."""
        pairs = zip(factors_in(self.start).values(), factors_in(params).values(), strict=True)
        kernels = ((np.asarray(before.dense()), np.asarray(after.dense())) for before, after in pairs)
        return float(np.median([np.linalg.norm(after - before) / np.linalg.norm(before) for before, after in kernels]))

    def _batches(self, seed: int, epochs: int) -> list[data.Split]:
        rng, whole = np.random.default_rng(seed), len(self.train) // BATCH * BATCH
        order = np.concatenate([rng.permutation(len(self.train))[:whole] for _ in range(epochs)])
        return list(map(self.train.take, order.reshape(-1, BATCH)))

    def _without_room(self, params: PyTree) -> PyTree:
        ranks = {path: tuple(active_ranks(w).tolist()) for path, w in factors_in(params).items()}
        tight = {path: with_capacity(weight, ranks[path]) for path, weight in factors_in(params).items()}
        return replace_leaves(params, tight, is_structured)

    @functools.partial(jax.jit, static_argnums=(0, 5))
    def _gradient(self, params: PyTree, rest: PyTree, x: Any, y: Any, with_bases: bool) -> tuple[PyTree, PyTree]:
        def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
            params = params if with_bases else freeze_bases(params)
            logits, new = robustlr.factored(self.network.train)(params, rest, x, jax.random.key(0))
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        return jax.grad(loss, has_aux=True)(params)


def _optimizer(rule: Rule, strengths: Strengths, steps: int) -> optax.GradientTransformation:
    """AdamW as the trainer has it, but no basis decays."""

    def decays(tree: PyTree) -> PyTree:
        leaves = named_leaves(tree)
        return replace_leaves(tree, {path: x.ndim > 1 and path[-2:] not in ("/U", "/V") for path, x in leaves.items()})

    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, int(_WARMUP * steps), steps)
    adamw = optax.adamw(lambda count: strengths.rate * shape(count), weight_decay=strengths.decay, mask=decays)
    inner = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    if rule.bases == "augmented":
        inner = optim.dlrt(
            inner,
            beta=strengths.beta,
            tolerance=strengths.tolerance,
            coefficient_steps=rule.cycle - 1,
            moments=rule.moments,
            align=rule.align,
        )
    return optim.relative(inner, scale=strengths.scale)


@jax.jit(static_argnums=0)
def _first_state(rule: Rule, strengths: Strengths, params: PyTree) -> optax.OptState:
    return _optimizer(rule, strengths, 1).init(params)


@jax.jit(static_argnums=(0, 1, 2))
def _update(rule: Rule, steps: int, settled: bool, strengths: Strengths, params: Any, state: Any, grads: Any) -> Any:
    optimizer = optax.with_extra_args_support(_optimizer(rule, strengths, steps))
    updates, state = optimizer.update(grads, state, params, basis_gradients=not settled)
    params = optax.apply_updates(params, updates)
    if rule.bases == "orthonormal":
        params = replace_leaves(params, {path: _gauged(w) for path, w in factors_in(params).items()}, is_structured)
    return params, state


def _gauged(weight: Any) -> Any:
    """The same kernel with orthonormal bases. No column changes sign, so Adam's moments still fit."""

    def split(basis: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, r = jnp.linalg.qr(basis)
        signs = jnp.where(jnp.diag(r) < 0, -1, 1)
        return q * signs, r * signs[:, None]

    (U, left), (V, right) = split(weight.U), split(weight.V)
    return dataclasses.replace(weight, U=U, S=left @ weight.S @ right.T, V=V)
