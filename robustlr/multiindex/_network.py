"""The paper's network."""

import dataclasses

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer
from robustlr.multiindex._arrays import check_widths, unit_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TwoLayer:
    """f(x) = offset + sum over j of a_j relu(<w_j, x> + b_j). Calling it on `[..., d]` gives `[...]`.

    Attributes:
        W: The features, one a row: `[neurons, d]`.
        b, a: `[neurons]`.
        offset: A constant that is never trained. The paper has none; `two_phase` puts the mean of y there.
    """

    W: jax.Array
    b: jax.Array
    a: jax.Array
    offset: float | jax.Array = 0.0

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        check_widths("x", x, "the network's features", self.W)
        return jax.nn.relu(x @ self.W.T + self.b) @ self.a + self.offset


def two_layer(key: jax.Array, *, d: int, neurons: int = 100) -> TwoLayer:
    """The authors' random start: rows uniform on the sphere, standard Gaussian b, and Gaussian a over `neurons`."""
    check_integer("d", d)
    check_integer("neurons", neurons)
    W, b, a = map(jax.random.normal, jax.random.split(key, 3), ((neurons, d), (neurons,), (neurons,)))
    return TwoLayer(unit_rows(W), b, a / neurons, jnp.zeros((), a.dtype))
