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
        b: The biases, `[neurons]`.
        a: The output weights, `[neurons]`.
        offset: A constant that is never trained. The paper has none; `two_phase` puts the mean of y there.

    Examples:
        >>> network = robustlr.multiindex.TwoLayer(W=jnp.array([[1.0], [-1.0]]), b=jnp.zeros(2), a=jnp.ones(2))
        >>> network(jnp.array([[-2.0], [3.0]])).tolist()  # relu(x) + relu(-x) = |x|
        [2.0, 3.0]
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
    """A random `TwoLayer`, drawn as in the authors' code.

    Each w_j is uniform on the sphere, b_j is standard Gaussian, and a_j is standard Gaussian over `neurons`.

    Args:
        key: A random key.
        d: The dimension of the inputs.
        neurons: The width of the hidden layer.

    Examples:
        >>> network = robustlr.multiindex.two_layer(jax.random.key(0), d=4, neurons=3)
        >>> print(np.linalg.norm(network.W, axis=1).round(3))
        [1. 1. 1.]
    """
    check_integer("d", d)
    check_integer("neurons", neurons)
    W, b, a = map(jax.random.normal, jax.random.split(key, 3), ((neurons, d), (neurons,), (neurons,)))
    return TwoLayer(unit_rows(W), b, a / neurons, jnp.zeros((), a.dtype))
