"""How far one model's answers are from another's."""

import jax
import jax.numpy as jnp

from robustlr.data import PADDING
from robustlr.tasks import Task


def has_logits(task: Task) -> bool:
    return bool(task.classes) or task.generates


def divergences(student: jax.Array, teacher: jax.Array) -> jax.Array:
    """The KL divergence from the teacher's softmax, along the last axis."""
    log_p = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(student)), -1)


def asked(task: Task, x: jax.Array) -> jax.Array:
    """A mask of the answers that a batch has: one for each example, or for each token of a language model's."""
    return x != PADDING if task.generates else jnp.ones(len(x), bool)
