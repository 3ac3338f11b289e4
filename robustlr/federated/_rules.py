"""FedSVD, its baselines and its variants, each as what the server does to one adapter."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from robustlr import linalg
from robustlr._linalg import orthonormalize
from robustlr.weights import LoRA, as_base, base_matrix, kaiming, orthonormal, pissa


@dataclasses.dataclass(frozen=True)
class Round:
    """What a rule may use besides the mean.

    Attributes:
        key: A random key for this adapter.
        trained: The factors that the clients have just trained.
        product: Gives the weighted mean of the clients' B A.
        earlier: The times that the rule has been applied before.
    """

    key: jax.Array
    trained: str
    product: Callable[[], jax.Array]
    earlier: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    """A way to train adapters together. The server always begins with the weighted mean of each trained factor.

    Attributes:
        trains: The factors that clients train in successive rounds, repeating: `"B"`, `"A"`, `"AB"` or `""`.
        start: Prepares each fresh adapter.
        finish: `finish(adapter, round)` gives the next adapter from the mean one.
        changes: What `finish` changes, which the server then sends: among `"A"`, `"B"` and `"base"`. `"O"` is for an
            A whose rows stay in their first span, and is sent as r x r coordinates.

    Examples:
        >>> rule = robustlr.federated.Rule(trains=("B", "A"))  # Clients train the two factors in turn.
        >>> adapter = robustlr.LoRA(jnp.zeros((2, 1)), A=jnp.array([[3.0, 4.0]]), B=jnp.zeros((1, 1)))
        >>> sorted(robustlr.federated.Federation(rule).init({"kernel": adapter})[1].arrays)
        ['kernel/A', 'kernel/B']
    """

    trains: tuple[str, ...] = ("B",)
    start: Callable[[LoRA], LoRA] = lambda adapter: adapter
    finish: Callable[[LoRA, Round], LoRA] | None = None
    changes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.trains, str) or not self.trains or set(self.trains) - {"A", "B", "AB", ""}:
            raise ValueError(f"trains must be a tuple of 'A', 'B', 'AB' or '', got {self.trains!r}.")
        if set(self.changes) - {"A", "B", "O", "base"} or {"A", "O"} <= set(self.sends):
            raise ValueError(f"changes must be among A, B and base, or O if A is not trained; got {self.changes!r}.")

    @property
    def sends(self) -> list[str]:
        return sorted({*"".join(self.trains), *self.changes})

    @property
    def allows_momentum(self) -> bool:
        """The last step has no meaning once `finish` has replaced a trained A, or moved the adapter into the base."""
        return self.finish is None or ("A" not in "".join(self.trains) and "base" not in self.changes)


def _with(adapter: LoRA, B: jax.Array, A: jax.Array) -> LoRA:
    return dataclasses.replace(adapter, B=B, A=A)


def _svd(adapter: LoRA, round: Round) -> LoRA:
    return _with(adapter, *linalg.refactorize(adapter.B, adapter.A))


def _svd_once(adapter: LoRA, round: Round) -> LoRA:
    B, A = linalg.refactorize(adapter.B, adapter.A)
    return _with(adapter, jnp.where(round.earlier == 0, B, adapter.B), jnp.where(round.earlier == 0, A, adapter.A))


def _randomized_svd(iterations: int) -> Callable[[LoRA, Round], LoRA]:
    return lambda w, round: _with(w, *linalg.randomized_refactorize(round.key, w.B, w.A, iterations=iterations))


def _balanced_svd(adapter: LoRA, round: Round) -> LoRA:
    """U sqrt(S) and sqrt(S) V^T. A zero singular value would end its direction for good, so then nothing changes."""
    B, A = linalg.refactorize(adapter.B, adapter.A)
    values = jnp.linalg.norm(B, axis=0)
    full, roots = values.min() > 10 * jnp.finfo(B.dtype).eps * values.max(), jnp.sqrt(values)
    return _with(adapter, jnp.where(full, B / roots, adapter.B), jnp.where(full, roots[:, None] * A, adapter.A))


def _alternate(adapter: LoRA, round: Round) -> LoRA:
    """Refactorises B A so that the factor which is not trained in the next round is orthonormal."""
    B, A = linalg.refactorize(adapter.B, adapter.A)
    if round.trained == "A" or len(B) < len(A):
        return _with(adapter, B, A)
    Q = orthonormalize(B)
    return _with(adapter, Q, (Q.T @ B) @ A)


def _shifted(adapter: LoRA, product: jax.Array) -> LoRA:
    return dataclasses.replace(adapter, base=as_base(adapter, base_matrix(adapter) + adapter.scale * product))


def _correct_base(adapter: LoRA, round: Round) -> LoRA:
    return _shifted(adapter, round.product() - adapter.B @ adapter.A)


def _merge(adapter: LoRA, round: Round) -> LoRA:
    fresh = kaiming(round.key, adapter.A.shape, adapter.A.dtype)
    return _with(_shifted(adapter, round.product()), jnp.zeros_like(adapter.B), fresh)


RULES: dict[str, Rule] = {
    "fedsvd": Rule(finish=_svd, changes=("O",)),
    "fedavg": Rule(trains=("AB",)),
    "ffa-lora": Rule(),
    "flora": Rule(trains=("AB",), finish=_merge, changes=("base",)),
    "fedex-lora": Rule(trains=("AB",), finish=_correct_base, changes=("base",)),
    "fedrand": Rule(trains=("B", "A")),
    "fixed-orthonormal": Rule(start=orthonormal),
    "fixed-pissa": Rule(start=pissa),
    "fedsvd-balanced": Rule(finish=_balanced_svd, changes=("O",)),
    "fedsvd-randomized": Rule(finish=_randomized_svd(2), changes=("A",)),
    "fedsvd-randomized-10": Rule(finish=_randomized_svd(10), changes=("A",)),
    "orthonormalize-once": Rule(finish=_svd_once, changes=("O",)),
    "ffa-lora-scaled": Rule(start=lambda adapter: _with(adapter, adapter.B / math.sqrt(3), math.sqrt(3) * adapter.A)),
    "alternation": Rule(trains=("B", "A"), start=orthonormal, finish=_alternate),
    "merge-redraw": Rule(start=orthonormal, finish=lambda *args: orthonormal(_merge(*args)), changes=("A", "base")),
    "head-only": Rule(trains=("",)),
}
