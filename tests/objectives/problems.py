"""A small classifier, and one step of an objective on it."""

import jax
import jax.numpy as jnp
import optax

from robustlr.objectives import Objective
from tests.helpers import KEY, normal

X, Y, EPS = jax.nn.sigmoid(2 * normal(8, 5)), jnp.arange(8) % 3, 0.1
PARAMS = {"hidden": 2 * normal(5, 7), "head": normal(7, 3)}

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def model(params, x):
    return jnp.tanh((x - 0.5) @ params["hidden"]) @ params["head"]


def plain_gradient(x=X, y=Y):
    return jax.grad(lambda params: cross_entropy(model(params, x), y).mean())(PARAMS)


def input_gradient(u):
    return jax.grad(lambda u: cross_entropy(model(PARAMS, u), Y).sum())(u)


def first_step(method, x=X, y=Y, *, eps=EPS, apply_fn=model, params=PARAMS, **options):
    objective = Objective(method, eps=eps, **options)
    grads, _, info = jax.jit(objective.grad, static_argnums=1)(KEY, apply_fn, params, objective.init(x), x, y)
    return grads, info
