"""Differential dynamic programming's backward equations, integrated as they stand, against autodiff of the solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from robustlr import ode
from tests.helpers import assert_close, normal

R_U, R_V, STEPS = 0.3, 0.7, 200


def field(t, x, u, v):
    return jnp.tanh(u.reshape(3, 3) @ x + t) * jnp.cos(v * x)


def terminal(x):
    return -jax.nn.log_softmax(x)[0]


@pytest.fixture(scope="module")
def found():
    def end(u, v):
        return ode.solve(lambda t, x: field(t, x, u, v), x0, steps=STEPS)

    def cost(u, v):
        return terminal(end(u, v)) + R_U * u @ u / 2 - R_V * v @ v / 2

    def backward(t, Q):
        F_x, F_u, F_v = jax.jacfwd(field, (1, 2, 3))(t, Q["state"], u, v)
        falls = {
            "state": -field(t, Q["state"], u, v),
            "x": F_x.T @ Q["x"],
            "u": R_U * u + F_u.T @ Q["x"],
            "v": -R_V * v + F_v.T @ Q["x"],
            "xx": F_x.T @ Q["xx"] + Q["xx"] @ F_x,
            "xu": F_x.T @ Q["xu"] + Q["xx"] @ F_u,
            "xv": F_x.T @ Q["xv"] + Q["xx"] @ F_v,
            "uu": R_U * np.eye(9) + F_u.T @ Q["xu"] + Q["xu"].T @ F_u,
            "vv": -R_V * np.eye(3) + F_v.T @ Q["xv"] + Q["xv"].T @ F_v,
            "uv": F_u.T @ Q["xv"] + Q["xu"].T @ F_v,
        }
        return jax.tree.map(jnp.negative, falls)

    def everything():
        x, pull = jax.vjp(end, u, v)
        names = "u", "v", "xu", "xv", "uu", "vv", "uv"
        Q = {name: jnp.zeros([9 if side == "u" else 3 for side in name]) for name in names}
        Q |= {"state": x, "x": jax.grad(terminal)(x), "xx": jax.hessian(terminal)(x)}
        P = jax.nn.softmax(x)
        return {
            "Q": ode.solve(backward, Q, steps=STEPS, span=(1, 0)),
            "terminal": Q["xx"],
            "jacobians": jax.jacfwd(end, (0, 1))(u, v),
            "vectors": jax.vmap(pull)(jnp.sqrt(P)[:, None] * (np.eye(3) - P)),
            "gradients": jax.grad(cost, (0, 1))(u, v),
            "hessian": jax.jacfwd(jax.jacfwd(cost))(u, v),
        }

    with jax.enable_x64():
        x0, u, v = (np.float64(x) for x in (normal(3), normal(9), normal(3, seed=1)))
        return jax.device_get(jax.jit(everything)())


def test_the_first_order_terms_are_the_gradients(found):
    assert_close((found["Q"]["u"], found["Q"]["v"]), found["gradients"], 1e-9)


def test_the_second_order_terms_are_gauss_newton_s_blocks_and_not_the_hessian(found):
    Q, H, (J_u, J_v), (p, s) = (found[name] for name in ("Q", "terminal", "jacobians", "vectors"))
    blocks = Q["uu"] - R_U * np.eye(9), Q["vv"] + R_V * np.eye(3), Q["uv"]
    assert_close(blocks, (J_u.T @ H @ J_u, J_v.T @ H @ J_v, J_u.T @ H @ J_v), 1e-9)
    assert_close(blocks, (p.T @ p, s.T @ s, p.T @ s), 1e-9)
    assert np.abs(Q["uu"] - found["hessian"]).max() > 0.01
