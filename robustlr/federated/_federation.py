"""Federated training of adapters: the client's step and the server's, which share only their messages."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_choice, check_integer, check_number, check_trainable
from robustlr._linalg import orthonormalize, precise
from robustlr._tree import PyTree, replace_leaves
from robustlr.federated._aggregation import Updates, gathered, mean
from robustlr.federated._message import Gradient, Message, descend, restricted
from robustlr.federated._rules import RULES, Round, Rule
from robustlr.privacy import ExampleLoss
from robustlr.weights import Leaves, LoRA, adapters_in, combine, is_structured, plain_leaves, trainable


class Federation:
    """Rounds of federated LoRA. All methods but `init` are pure, and run under `jit`.

    Every party holds `params`, the common start, which never changes. A round is `client_step` on each chosen client
    and then `server_step`. A client needs only the newest message, whatever rounds it has missed.

    Under FedSVD the clients train only B. The server averages it, and replaces B and A by `linalg.refactorize(B, A)`.

    Args:
        rule: `"fedsvd"` (Lee et al., 2025), the name of a baseline or a variant, or a `Rule`.
        also: A regular expression for plain parameters that are trained and averaged too, such as a head.
        period: The rule's `finish` runs in rounds whose number is a multiple of this; with 0, never. Other rounds only
            average.
        warmup: The number of rounds at the start that only average.
        momentum: The share of its last step that the server adds to the next (Hsu et al., 2019). It costs no privacy.
            When a rule changes A, the last step in B is rewritten for the new A.

    Examples:
        >>> federation = robustlr.federated.Federation("fedsvd")
        >>> adapter = robustlr.LoRA(jnp.zeros((2, 1)), A=jnp.array([[3.0, 4.0]]), B=jnp.zeros((1, 1)))
        >>> params, message = federation.init({"kernel": adapter})
        >>> updates = [{"kernel/B": jnp.array([[1.0]])}, {"kernel/B": jnp.array([[3.0]])}]  # From `client_step`.
        >>> message = federation.server_step(jax.random.key(0), params, message, updates)
        >>> adapter = federation.model(params, message)["kernel"]
        >>> print(np.array(adapter.B).round(2), np.array(adapter.A).round(2))
        [[10.]] [[0.6 0.8]]

    References:
        Lee et al., "FedSVD: Adaptive Orthogonalization for Private Federated Learning with LoRA", NeurIPS 2025, arXiv
        2505.12805. Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated Visual
        Classification", 2019.
    """

    def __init__(
        self,
        rule: str | Rule = "fedsvd",
        *,
        also: str | None = None,
        period: int = 1,
        warmup: int = 0,
        momentum: float = 0.0,
    ) -> None:
        if not isinstance(rule, Rule):
            check_choice("rule", rule, RULES)
        check_integer("period", period, low=0)
        check_integer("warmup", warmup, low=0)
        self._rule = rule if isinstance(rule, Rule) else RULES[rule]
        check_number("momentum", momentum, below=1)
        if momentum and not self._rule.allows_momentum:
            raise ValueError("momentum needs a rule that only averages, or that keeps the span of A. Leave it out.")
        self._also, self._period, self._warmup, self._momentum = also, period, warmup, momentum

    def init(self, params: PyTree) -> tuple[PyTree, Message]:
        """The common start and the first message, from what `robustlr.adapt` returned."""
        check_trainable(params)
        if not (adapters := adapters_in(params)) and self._rule.sends:
            raise ValueError("params have no adapters. Add them with robustlr.adapt; for factors, use FeDLRT.")
        if "base" in self._rule.sends and any(is_structured(w.base) for w in adapters.values()):
            raise ValueError("This rule changes the bases, which must be plain kernels. Adapt densify(params).")
        params = replace_leaves(params, {path: self._rule.start(w) for path, w in adapters.items()}, is_structured)
        self._requested(params, 0)
        arrays = self._packed(params, adapters_in(params)) | plain_leaves(params, self._also)
        phases = range(len(self._rule.trains)) if self._momentum else ()
        velocity = {path: jnp.zeros_like(x) for phase in phases for path, x in self._requested(params, phase).items()}
        return params, Message(arrays, jnp.zeros((), jnp.int32), velocity=velocity)

    def exchanges(self, steps: int) -> tuple[int, ...]:
        """The gradients that a client computes in each exchange of a round: what a ledger must be charged."""
        return (steps,)

    @precise
    def model(self, params: PyTree, message: Message) -> PyTree:
        """The parameters that `message` describes."""
        arrays = dict(message.arrays)
        if "O" in self._rule.sends:
            adapters = adapters_in(params)
            bases = _by_shape(lambda A: orthonormalize(A.T), {path: w.A for path, w in adapters.items()})
            arrays |= {f"{path}/A": arrays.pop(f"{path}/O") @ bases[path].T for path in adapters}
        return combine(params, arrays)

    def requested(self, params: PyTree, message: Message) -> Leaves:
        """The arrays that `message` asks clients to train. An update has their paths, shapes and types."""
        return self._requested(self.model(params, message), message.phase)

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
        """Trains on one client's data, from a fresh optimizer state.

        Args:
            key: New for each client and message, and secret if the gradient is to be private.
            params: The common start, from `init`.
            message: The server's newest message.
            loss_fn: `loss_fn(params, example, key)`, on the whole model.
            gradient: `gradient(key, loss_fn, trained)` gives a gradient and any figures: `privacy.gradient`, with
                this client's data and terms bound.
            optimizer: Any Optax transform.
            steps: How many to take.
            previous: This client's update in the round's last exchange. Only `FeDLRT` has several.

        Returns:
            The update to send, and the steps' stacked figures, which stay with the client.
        """
        model = self.model(params, message)
        loss = restricted(loss_fn, model)
        trained = self._requested(model, message.phase)
        return descend(key, lambda key, trained: gradient(key, loss, trained), trained, optimizer, steps)

    @precise
    def server_step(
        self, key: jax.Array, params: PyTree, message: Message, updates: Updates, weights: Any = None
    ) -> Message:
        """The next message, from the clients' `updates` and their `weights`: usually their rows, by default equal.

        The updates are a list, or one update with a leading axis of clients. The step only post-processes them, so
        it costs no privacy and `key` need not be secret.

        A client whose update is not finite is left out; `finite_clients` tells which, and outside `jit` so does a
        warning. Weights that are negative, not finite or all 0 are refused, or count as 0 if they are traced. With no
        client left, the model stays as it is.
        """
        rule, before = self._rule, self.model(params, message)
        sent, velocity = self._requested(before, message.phase), message.velocity
        stacked, weights, heard = gathered(updates, weights, sent)
        if self._momentum:
            if not sent.keys() <= velocity.keys():
                raise ValueError("With momentum, message must be the server's own, with its velocity.")
            stacked = {path: x + jnp.where(heard, self._momentum * velocity[path], 0) for path, x in stacked.items()}
            steps = {path: mean(x - sent[path], weights) for path, x in stacked.items()}
            velocity = velocity | {path: jnp.where(heard, step, velocity[path]) for path, step in steps.items()}
        model = combine(before, {path: mean(arrays, weights) for path, arrays in stacked.items()})
        adapters, number = adapters_in(model), message.round + 1
        if rule.finish is not None and self._period:
            keys = jax.random.split(key, len(adapters))
            jobs = {
                path: (keys[index], w, stacked.get(f"{path}/B", w.B), stacked.get(f"{path}/A", w.A))
                for index, (path, w) in enumerate(adapters.items())
            }
            finish = functools.partial(self._finish, number, rule.trains[message.phase], weights)
            averaged, adapters = adapters, _by_shape(finish, jobs)
            velocity = velocity | _rewritten(velocity, averaged, adapters)
        arrays = self._packed(params, adapters) | plain_leaves(model, self._also)
        return Message(arrays, number, (message.phase + 1) % len(rule.trains), velocity)

    def _finish(self, number: jax.Array, trained: str, weights: jax.Array, job: Any) -> LoRA:
        key, adapter, Bs, As = job

        def product() -> jax.Array:
            B, A = (jnp.broadcast_to(factor, (len(weights), *factor.shape[-2:])) for factor in (Bs, As))
            return jnp.einsum("kor,kri->oi", weights.astype(B.dtype)[:, None, None] * B, A)

        assert self._rule.finish is not None
        earlier = (number - 1) // self._period - self._warmup // self._period
        finished = self._rule.finish(adapter, Round(key, trained, product, earlier))
        due = (number % self._period == 0) & (number > self._warmup)
        parts = ["A" if part == "O" else part for part in self._rule.sends]
        chosen = {part: jnp.where(due, getattr(finished, part), getattr(adapter, part)) for part in parts}
        return dataclasses.replace(adapter, **chosen)

    def _requested(self, params: PyTree, phase: int) -> Leaves:
        return trainable(params, parts=self._rule.trains[phase], also=self._also)

    @precise
    def _packed(self, start: PyTree, adapters: dict[str, LoRA]) -> Leaves:
        parts = [part for part in self._rule.sends if part != "O"]
        arrays = {f"{path}/{part}": getattr(w, part) for path, w in adapters.items() for part in parts}
        if "O" in self._rule.sends:
            pairs = {path: (adapters[path].A, w.A) for path, w in adapters_in(start).items()}
            coordinates = _by_shape(lambda pair: pair[0] @ orthonormalize(pair[1].T), pairs)
            arrays |= {f"{path}/O": array for path, array in coordinates.items()}
        return arrays


def _rewritten(velocity: Leaves, old: dict[str, LoRA], new: dict[str, LoRA]) -> Leaves:
    """The steps in B that, with the new A, come closest to changing each kernel as they did with the old."""
    jobs = {f"{path}/B": (velocity[f"{path}/B"], old[path].A, new[path].A) for path in old if f"{path}/B" in velocity}
    return _by_shape(lambda job: job[0] @ (job[1] @ jnp.linalg.pinv(job[2])), jobs)


def _by_shape(fn: Callable[[Any], Any], items: dict[str, PyTree]) -> dict[str, Any]:
    """`fn` of each item, traced once for all items that are alike."""
    groups = defaultdict(list)
    for path, item in items.items():
        leaves, structure = jax.tree.flatten(item)
        groups[structure, *((leaf.shape, leaf.dtype) for leaf in leaves)].append(path)
    results: dict[str, Any] = {}
    for paths in groups.values():
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(items[path] for path in paths))
        # On a CPU, a batched decomposition blocks one of XLA's threads while it waits for the others. Running as many
        # at once as there are cores, such as one for each client, deadlocks. So a CPU takes the items one by one.
        out = jax.lax.platform_dependent(stacked, cpu=functools.partial(jax.lax.map, fn), default=jax.vmap(fn))
        results |= {path: jax.tree.map(lambda x, index=index: x[index], out) for index, path in enumerate(paths)}
    return results
