import dataclasses
import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import optim
from robustlr.optim._game import Game
from tests.helpers import assert_close, normal

X, Y = np.asarray(normal(24, 4)), np.arange(24) % 3
SHAPES = {"first": {"kernel": (4, 5), "bias": (5,)}, "last": {"kernel": (5, 3)}}


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def start(seed=0):
    drawn = lambda shape: jnp.asarray(normal(*shape, seed=seed) / 2, float)
    return jax.tree.map(drawn, SHAPES, is_leaf=lambda x: isinstance(x, tuple))


def model(params, x):
    return jnp.tanh(x @ params["first"]["kernel"] + params["first"]["bias"]) @ params["last"]["kernel"]


def loss(params, rows=slice(None)):
    logits = model(params, jnp.asarray(X, float)[rows])
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(Y)[rows]).mean()


def trained(optimizer, steps=200):
    """On changing batches, with a refresh every 50 steps."""
    optimizer = optax.with_extra_args_support(optimizer)

    @functools.partial(jax.jit, static_argnums=3)
    def step(params, state, rows, refresh):
        grads, curvature = optim.grad_and_curvature(loss, batch_size=16)(params, rows)
        updates, state = optimizer.update(grads, state, params, curvature=curvature if refresh else None)
        return optax.apply_updates(params, updates), state

    params, rng = start(), np.random.default_rng(0)
    state = optimizer.init(params)
    for index in range(steps):
        params, state = step(params, state, rng.permutation(24)[:16], index % 50 == 0)
    return params, state


def flat(layer):
    return np.concatenate([layer["kernel"], layer["bias"][None]]).ravel()


def test_the_worked_case():
    total, dv = Game(0.5, 1, 0.5, 3).newton_step(S=2, G=1, u=0, v=0.5)
    assert (total - dv, dv) == pytest.approx((-0.3, -0.05))


@hypothesis.given(st.floats(0, 1), st.floats(0.01, 2), st.floats(0.01, 1), st.floats(0, 3), st.booleans())
def test_each_entry_s_step_solves_its_system_even_where_the_adversary_s_block_is_singular(r, gap, eps, S, singular):
    game, (G, u, v) = Game(r, r + gap, eps, eps), np.float64(normal(3))
    S = game.b if singular else S
    du, dv = -np.linalg.solve([[S + game.a, S], [S, S - game.b]], [G + r * u, G - (r + gap) * v])
    assert_close(game.newton_step(S, G, u, v), (du + dv, dv), 1e-11)


def test_a_step_is_the_dense_saddle_solve_and_the_schur_formulas(float64):
    constants, params, v = {"r_u": 0.1, "r_v": 0.4, "eps_u": 0.05, "eps_v": 0.02}, start(), flat(start(1)["first"])
    optimizer = optim.gtsono(1.0, alpha=0.5, **constants)
    state = optimizer.init(params)
    state.layers["first/kernel"] = state.layers["first/kernel"]._replace(adversary=v.reshape(5, 5))
    grads, curvature = jax.jit(optim.grad_and_curvature(loss, batch_size=24))(params)
    updates, state = jax.jit(optimizer.update)(grads, state, params, curvature=curvature)

    G, identity = flat(grads["first"]), np.eye(25)
    values, vectors = np.linalg.eigh(np.kron(curvature.inputs["first/kernel"], curvature.outputs["first/kernel"]))
    C = vectors * (values / 2 + 24 * (vectors.T @ G) ** 2 / 2) @ vectors.T
    Q_uu, Q_vv, g_u, g_v = C + 0.15 * identity, C - 0.42 * identity, G + 0.1 * (flat(params["first"]) - v), G - 0.4 * v
    du, dv = np.split(-np.linalg.solve(np.block([[Q_uu, C], [C, Q_vv]]), np.concatenate([g_u, g_v])), 2)
    assert_close((flat(updates["first"]), flat(optim.adversary(state, params)["first"])), (du + dv, v + dv), 1e-9)
    for step, (own, g), (other, h) in ((du, (Q_uu, g_u), (Q_vv, g_v)), (dv, (Q_vv, g_v), (Q_uu, g_u))):
        coupling = C @ np.linalg.inv(other)
        assert_close(step, -np.linalg.solve(own - coupling @ C, g - coupling @ h), 1e-9)


@pytest.mark.parametrize("rate", [1, 0.3])
def test_on_a_quadratic_game_the_error_shrinks_by_one_minus_the_rate(rate):
    (S, target, u, v), game = np.float64(normal(4, 6)) ** 2, Game(0.2, 0.9, 0, 0)
    w = S * target / (S + 0.2 * 0.9 / 0.7)
    saddle = np.array([w * 0.9 / 0.7, -w * 0.2 / 0.7])
    total, dv = game.newton_step(S, S * (u + v - target), u, v)
    assert_close(np.array([u + rate * (total - dv), v + rate * dv]) - saddle, (1 - rate) * ([u, v] - saddle), 1e-12)


def test_the_default_game_is_matched_snopt_and_other_damping_is_not(float64):
    assert optim.matched_snopt() == pytest.approx({"damping": 0.05, "weight_decay": 1 / 900, "coupled_decay": True})
    expected, _ = trained(optim.snopt(0.05, **optim.matched_snopt()))
    assert_close(trained(optim.gtsono(0.05))[0], expected, 1e-9)
    assert loss(expected) < 0.5 * loss(start())

    even = {"r_u": 0.01, "r_v": 0.1, "eps_u": 0.04, "eps_v": 0.04}
    game, alone = (
        trained(o)[0] for o in (optim.gtsono(0.05, **even), optim.snopt(0.05, **optim.matched_snopt(**even)))
    )
    assert optax.tree.norm(optax.tree.sub(game, alone)) > 1e-3 * optax.tree.norm(alone)


def test_with_any_damping_the_sum_of_the_steps_has_its_formula_in_float32_too():
    game, (G, u, v) = Game(0.01, 0.1, 0.04, 0.04), np.asarray(normal(3, 50))
    d = game.a * game.b / (game.b - game.a)
    for S in (0.3, 1e6):
        total, _ = game.newton_step(np.float32(S), G, u, v)
        assert total.dtype == np.float32
        assert_close(total * (S + d), -(G + d * (0.01 * np.float64(u) / game.a + 0.1 * np.float64(v) / game.b)), 2e-5)


def test_outside_the_mask_a_layer_steps_alone_and_other_parameters_descend():
    params = start() | {"norm": {"scale": jnp.ones(3)}}
    grads, curvature = jax.jit(optim.grad_and_curvature(lambda p: loss(p) * p["norm"]["scale"][0], batch_size=24))(
        params
    )

    def first_step(optimizer):
        return jax.jit(optimizer.update)(grads, optimizer.init(params), params, curvature=curvature)

    updates, state = first_step(optim.gtsono(0.1, mask={"first": True, "last": False, "norm": False}))
    assert_close(updates["first"], first_step(optim.snopt(0.1, **optim.matched_snopt()))[0]["first"])
    assert_close(
        updates["last"], first_step(optim.snopt(0.1, damping=0.045, weight_decay=1e-3, coupled_decay=True))[0]["last"]
    )
    assert_close(updates["norm"]["scale"], -0.1 * grads["norm"]["scale"])
    v = optim.adversary(state, params)
    assert v["first"]["bias"].all() and not v["last"]["kernel"].any()
    assert state.nonconcave == pytest.approx(np.mean(state.layers["first/kernel"].table > 0.45))

    plain, decayed = (first_step(optim.snopt(0.1, weight_decay=decay))[0]["first"] for decay in (0, 0.5))
    assert_close(decayed, optax.tree.add_scale(plain, -0.05, params["first"]))


def test_a_wide_side_is_preconditioned_along_its_axes():
    x, params = normal(8, 2100), {"kernel": normal(2100, 1) / 50}
    grads, curvature = jax.jit(optim.grad_and_curvature(lambda p: jnp.sin(x @ p["kernel"]).mean(), batch_size=8))(
        params
    )
    optimizer = optim.snopt(1.0, alpha=0.5)
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params, curvature=curvature)
    G, S = grads["kernel"], np.square(x).mean(0)[:, None] * np.square(np.cos(x @ params["kernel"])).mean()
    assert_close(updates["kernel"], -G / (S / 2 + 8 * G**2 / 2 + 0.05))


def test_with_b_below_a_the_loss_rises():
    def first_step(eps_v):  # Traced constants pass unchecked.
        optimizer, (grads, curvature) = optim.gtsono(0.01, eps_v=eps_v), collect(start())
        updates, _ = optimizer.update(grads, optimizer.init(start()), start(), curvature=curvature)
        return loss(optax.apply_updates(start(), updates))

    collect, first_step = optim.grad_and_curvature(loss, batch_size=24), jax.jit(first_step)
    assert first_step(0.44) < loss(start()) < first_step(0.034)


def test_gda_is_heavy_ball_momentum(float64):
    rate, r_u, r_v = 0.2, 0.01, 0.8

    def update(grads, n, params):
        pull = optax.tree.add_scale(grads, r_u * r_v / (r_v - r_u), params)
        kept = optax.tree.scale(1 - rate * (r_u + r_v), n)
        return optax.tree.scale(-rate, n), optax.tree.add_scale(kept, rate * (r_v - r_u), pull)

    params, state = trained(optim.gda(rate, r_u=r_u, r_v=r_v))
    expected, n = trained(optax.GradientTransformation(functools.partial(optax.tree.scale, r_u), update))
    v = optim.adversary(state, params)
    assert_close((params, jax.tree.map(lambda w, v: r_u * (w - v) + r_v * v, params, v)), (expected, n), 1e-12)


def test_a_refresh_that_is_not_finite_keeps_the_basis_and_is_counted():
    optimizer, params = optim.gtsono(0.05), start()
    grads, curvature = jax.jit(optim.grad_and_curvature(loss, batch_size=24))(params)
    update = jax.jit(lambda state, curvature: optimizer.update(grads, state, params, curvature=curvature))
    assert_close(update(optimizer.init(params), None)[0], optax.tree.scale(-0.05, grads))

    _, state = update(optimizer.init(params), curvature)
    broken = dataclasses.replace(curvature, outputs=jax.tree.map(lambda B: B.at[0, 0].set(np.nan), curvature.outputs))
    (updates, after), (expected, kept) = update(state, broken), update(state, None)
    assert_close((updates, after.layers), (expected, kept.layers), 1e-6)
    assert (after.failures, kept.failures) == (2, 0)


def test_the_batch_s_adversary_climbs_the_gradient_by_rho():
    params, grads = start(), start(1)
    moved = optax.tree.sub(optim.batch_adversary(grads, params, rho=0.3, mask={"first": True, "last": False}), params)
    assert_close(moved["first"], optax.tree.scale(0.3 / optax.tree.norm(grads["first"]), grads["first"]))
    assert not moved["last"]["kernel"].any()
    assert_close(optim.batch_adversary(optax.tree.zeros_like(grads), params, rho=0.3), params, 0)


def updated(params, **extra):
    return optim.snopt(0.1).update(params, optim.snopt(0.1).init(start()), params, **extra)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.gtsono(0.1, eps_v=0.01), r"r_v \+ eps_v > r_u \+ eps_u > 0, got 0.02 and 0.045"),
        (lambda: optim.gtsono(0.1, r_u=0, r_v=0, eps_u=0), "> 0, got"),
        (lambda: optim.gtsono(0.1, r_u=0.02), "r_v must be above r_u"),
        (lambda: optim.gda(0.1, r_u=0, r_v=0), "r_v must be above r_u"),
        (lambda: optim.gtsono(0.1, r_u=-1), "r_u must be"),
        (lambda: optim.snopt(0.1, damping=0), "damping must be"),
        (lambda: optim.gtsono(0.1, mask=False).init(start()), "mask matches nothing"),
        (lambda: optim.gda(0.1, mask={"other": True}).init(start()), "structure of params"),
        (lambda: optim.snopt(0.1).init({"bias": jnp.ones(2)}), "has no kernel"),
        (lambda: optim.snopt(0.1).init(robustlr.factorize(model, start(), X, rank=1, where=bool)), "in optim.dlrt"),
        (lambda: optim.snopt(0.1).update(start(), None), "need the parameters"),
        (lambda: updated({"first": start()["first"]}), "state was made for other parameters"),
        (lambda: updated(start(), curvature=start()), "must come from optim.grad_and_curvature"),
        (lambda: optim.adversary(optax.adam(0.1).init(start()), start()), "one gtsono or gda, found 0"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
