import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from flax import linen, nnx

import robustlr
from robustlr import models, ode, training
from robustlr.cli._main import main
from robustlr.models._ode import set_solver
from tests.helpers import KEY, assert_close, convolve, equations, everything, normal

MATRIX, X = normal(3, 3), normal(2, 3)


def field(matrix, t, x):
    return jnp.cos(t) * x @ matrix


def exact(start=0, end=1):
    return np.asarray(X, float) @ scipy.linalg.expm((np.sin(end) - np.sin(start)) * np.asarray(MATRIX, float))


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_each_fixed_solver_shows_its_order(solver, order):
    with jax.enable_x64():
        solve = functools.partial(ode.solve, functools.partial(field, MATRIX), X.astype(float), solver=solver)
        coarse, fine = (np.linalg.norm(solve(steps=steps) - exact()) for steps in (32, 64))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "order"), [("bosh3", 3), ("dopri5", 5), ("tsit5", 5), ("dopri8", 8)])
def test_one_step_of_an_adaptive_solver_shows_its_order(solver, order):
    @jax.jit
    def error(angle):  # The span is shorter than the first step that the controller tries.
        turn = lambda t, x: 256 * angle * x[::-1] * np.array([-1, 1])
        end = ode.solve(turn, np.array([1.0, 0]), solver=solver, tolerance=1e3, max_steps=1, span=(0, 1 / 256))
        return jnp.linalg.norm(end - jnp.array([jnp.cos(angle), jnp.sin(angle)]))

    size = 0.5 if order == 8 else 0.05
    with jax.enable_x64():
        assert order + 0.7 < np.log2(error(size) / error(size / 2)) < order + 2  # dopri8's leading term is tiny.


@pytest.mark.parametrize("solver", ["dopri5", pytest.param(diffrax.Bosh3(), marks=pytest.mark.slow)])
def test_an_adaptive_solver_s_error_follows_its_tolerance(solver):
    @jax.jit
    def solve(tolerance):
        f = functools.partial(field, MATRIX)
        return ode.solve(f, X.astype(float), solver=solver, tolerance=tolerance, max_steps=4096, span=(2, 0.5))

    with jax.enable_x64():
        errors = [np.abs(solve(tolerance) - exact(2, 0.5)).max() / tolerance for tolerance in (1e-4, 1e-6, 1e-8)]
    assert all(0.001 < error < 30 for error in errors), errors


def test_the_state_may_be_a_tree_and_one_step_is_the_formula():
    swap = lambda t, x: {"p": -x["q"], "q": x["p"] + t}
    end = ode.solve(swap, {"p": 1.0, "q": 2.0}, solver="midpoint", steps=1, span=(1, 2))
    assert_close(end, {"p": 1 - (2 + 1), "q": 2 + (1 - 1 + 1.5)})


@pytest.mark.parametrize("solver", ["rk4", pytest.param("dopri5", marks=pytest.mark.slow)])
def test_a_factorised_field_runs_on_its_factors(solver):
    def model(params, x):
        return ode.solve(lambda t, x: jnp.tanh(convolve(x, params["kernel"]) + t), x, solver=solver)

    x, params = normal(2, 3, 3, 8), {"kernel": normal(3, 3, 8, 8) / 8}
    params = robustlr.factorize(model, params, x, rank=2, where=everything)
    loss = lambda fn: jax.jit(jax.value_and_grad(lambda params: jnp.square(fn(params, x)).mean()))(params)
    assert_close(loss(robustlr.factored(model)), loss(lambda params, x: model(robustlr.densify(params), x)))
    program = jax.make_jaxpr(robustlr.factored(robustlr.factored(model), convolutions="native"))(params, x).jaxpr
    kernels = {eqn.invars[1].aval.shape for eqn in equations(program) if "conv_general" in eqn.primitive.name}
    assert kernels == {(3, 3, 4, 4)}


def test_running_out_of_steps_is_an_error_and_a_field_that_is_not_finite_gives_nan(monkeypatch, capsys):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    solve = jax.jit(lambda rate: ode.solve(lambda t, x: -rate * x, jnp.ones(2), solver="bosh3", max_steps=12))
    assert_close(solve(1.0), np.full(2, np.exp(-1)), 1e-2)
    assert np.isnan(solve(np.nan)).all()
    with pytest.raises(Exception, match=r"used all its steps.*max_steps \(12\)"):
        solve(1e4).block_until_ready()

    monkeypatch.setattr(training, "train", lambda *args, **kwargs: solve(1e4).block_until_ready())
    assert main(["train"]) == 1
    assert "Raise --solver-max-steps (12)" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("make", [lambda rngs: nnx.BatchNorm(3, rngs=rngs), lambda rngs: nnx.Dropout(0.5, rngs=rngs)])
def test_a_field_that_changes_state_is_refused(make):
    layer = make(nnx.Rngs(0))
    block = models.ODEBlock(lambda t, x: layer(x))
    with pytest.raises(ValueError, match="field changes state"):
        block(X)
    layer.eval()
    assert_close(block(X), X * (1 + 1 / 2 + 1 / 8 + 1 / 48 + 1 / 384) ** 2)


class LinenBlock(linen.Module):
    layer: linen.Module
    called_before: bool = True

    @linen.compact
    def __call__(self, x):
        if self.called_before and self.is_initializing():
            self.layer(x)
        return ode.solve(lambda t, x: self.layer(x), x, solver="euler", steps=1)


def test_a_linen_field_works_once_its_variables_exist():
    y, variables = LinenBlock(linen.Dense(3, use_bias=False)).init_with_output(KEY, X)
    assert_close(y, X + X @ variables["params"]["layer"]["kernel"])
    with pytest.raises(ValueError, match="call it once before the solve"):
        LinenBlock(linen.Dense(3), called_before=False).init(KEY, X)


@pytest.mark.parametrize("layer", [linen.BatchNorm(False), linen.Dropout(0.5, deterministic=False)])
@pytest.mark.parametrize("mutable", [False, ["batch_stats"]])
def test_a_linen_field_that_changes_state_is_refused(layer, mutable):
    variables = {name: {"layer": part} for name, part in layer.init(KEY, X).items()}
    with pytest.raises(ValueError, match="field changes state"):
        LinenBlock(layer).apply(variables, X, rngs={"dropout": KEY}, mutable=mutable)


def test_a_block_keeps_the_options_that_are_not_set_unless_its_solver_changes():
    block = models.ODEBlock(lambda t, x: x, solver="dopri5", tolerance=0.1)
    set_solver(block, max_steps=200)
    assert (block.solver, block.tolerance, block.max_steps) == ("dopri5", 0.1, 200)
    set_solver(block, solver="euler")
    assert_close(block(X), X * 1.5**2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "rk45"}, "solver must be one of euler"),
        ({"solver": diffrax.Euler()}, "an adaptive solver such as"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"tolerance": 0.1}, "takes a number of steps"),
        ({"solver": "dopri5", "steps": 4}, "chooses its own steps"),
        ({"span": 1.0}, "pair of times"),
        ({"x": jnp.arange(3)}, "must hold floats"),
        ({"field": lambda t, x: x[0]}, "slope of the shape"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ode.solve(**{"field": lambda t, x: x, "x": X} | options)
