"""Random changes to training images."""

import jax
import jax.numpy as jnp


def augment(key: jax.Array, x: jax.Array, kind: str) -> jax.Array:
    """Shifts each image by up to an eighth of its size, and mirrors half of them.

    A shift reflects at the edge; a crop fills it with zeros.
    """
    if kind == "none":
        return x
    keys = jax.random.split(key, 3)
    n, height, width, _ = x.shape

    def positions(key: jax.Array, length: int) -> jax.Array:
        reach = min(max(length // 8, 1), length - 1) if kind != "flip" else 0
        shifted = jnp.arange(length) + jax.random.randint(key, (n, 1), -reach, reach + 1)
        if "crop" in kind:
            return jnp.where((shifted < 0) | (shifted >= length), length, shifted)
        return length - 1 - jnp.abs(length - 1 - jnp.abs(shifted))

    rows, columns = positions(keys[0], height), positions(keys[1], width)
    if "flip" in kind:
        columns = jnp.where(jax.random.bernoulli(keys[2], shape=(n, 1)), columns[:, ::-1], columns)
    if "crop" in kind:
        x = jnp.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
    return jax.vmap(lambda image, r, c: image[r][:, c])(x, rows, columns)
