"""What a decoder's tokens may see: those before them in the same call or, in generation, in earlier calls too."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from robustlr.models._attention import attend

Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values, `[batch, room, heads, width]`.


class Past:
    """The attention of one call. `places` is `[batch or 1, tokens]`, and `allowed` is `[batch, tokens, seen]`."""

    def __init__(self, places: jax.Array, allowed: jax.Array) -> None:
        self.places, self._allowed = places, allowed

    @staticmethod
    def within(mask: jax.Array) -> "Past":
        places = jnp.arange(mask.shape[1])[None]
        return Past(places, (mask[:, None] > 0) & (places[:, None] <= places[..., None]))

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, drop: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return attend(q, k, v, self._allowed, drop)


class CachedPast(Past):
    """Each layer in turn writes its keys and values at `places` of the cache. The result is in `cache`."""

    def __init__(self, places: jax.Array, earlier: Cache) -> None:
        super().__init__(places, jnp.arange(earlier[0][0].shape[1]) <= places[..., None])
        self._earlier = iter(earlier)
        self.cache: Cache = []

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, drop: Callable[[jax.Array], jax.Array]) -> jax.Array:
        (keys, values), index = next(self._earlier), (jnp.arange(len(q))[:, None], self.places)
        self.cache.append((keys.at[index].set(k), values.at[index].set(v)))
        return super().attend(q, *self.cache[-1], drop)
