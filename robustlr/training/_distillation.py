"""Learning from a finished run's answers as well as from the labels (Hinton, Vinyals and Dean, 2015)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from robustlr._tree import PyTree
from robustlr.tasks import Classification, Task


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distillation:
    """The teacher, and the loss (1 - share) CE(labels) + share T^2 KL(teacher at T, student at T).

    The teacher sees the clean, augmented inputs. Attacks and penalties work on this whole loss.
    """

    params: PyTree
    state: PyTree
    infer: Callable[[PyTree, PyTree, jax.Array], jax.Array] = dataclasses.field(metadata={"static": True})
    share: float = dataclasses.field(metadata={"static": True})
    temperature: float = dataclasses.field(metadata={"static": True})
    task: Task = dataclasses.field(default=Classification(), metadata={"static": True})

    def targets(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """`[batch, 2, ..., classes]`: the labels one-hot, and the teacher's probabilities."""
        logits = self.infer(self.params, self.state, x).astype(jnp.float32)
        labels = jax.nn.one_hot(self.task.labels(y), logits.shape[-1])
        return jnp.stack([labels, jax.nn.softmax(logits / self.temperature)], 1)

    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        hard = optax.softmax_cross_entropy(logits, targets[:, 0])
        soft = optax.kl_divergence(jax.nn.log_softmax(logits / self.temperature), targets[:, 1])
        losses = (1 - self.share) * hard + self.share * self.temperature**2 * soft
        if losses.ndim == 1:
            return losses
        asked = targets[:, 0].sum(-1)  # The mean over a text's tokens that have a label.
        return (asked * losses).sum(-1) / jnp.maximum(asked.sum(-1), 1)
