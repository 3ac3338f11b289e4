import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from tests.helpers import KEY, assert_close, convnet, convnet_params, equations, mlp, mlp_params, normal


def tied(params, x):
    return jnp.tanh(x @ params["kernel"]) @ params["kernel"].T


MODELS = {
    "mlp": (mlp, mlp_params(), normal(5, 6), None),
    "convnet": (convnet, convnet_params(), normal(2, 6, 6, 2), None),
    "tied": (tied, {"kernel": normal(6, 9) / 3}, normal(5, 6), "kernel"),
}


def adapted(name="mlp", **options):
    model, params, x, where = MODELS[name]
    return jax.jit(functools.partial(robustlr.adapt, KEY, model, where=where, **{"rank": 3} | options))(params, x)


def moved(params):
    trained = robustlr.trainable(params)
    return robustlr.combine(
        params, {path: np.asarray(a) + 0.1 * np.asarray(normal(*a.shape)) for path, a in trained.items()}
    )


@pytest.mark.parametrize(("name", "dora"), [("mlp", False), ("convnet", True), ("tied", True)])
def test_it_starts_as_its_base_and_then_equals_its_merge_gradients_too(name, dora):
    model, base, x, _ = MODELS[name]
    params = adapted(name, alpha=6, dora=dora)

    @jax.jit
    def both(params):
        def run(fn):
            loss = lambda trained: jnp.sin(fn(robustlr.combine(params, trained), x)).sum()
            return fn(params, x), jax.grad(loss)(robustlr.trainable(params))

        return run(robustlr.factored(model)), run(lambda params, x: model(robustlr.densify(params), x)), model(base, x)

    (output, _), _, expected = both(params)
    assert_close(output, expected)
    unmerged, merged, _ = both(moved(params))
    assert_close(unmerged, merged)
    assert np.abs(unmerged[0] - expected).max() > 1e-3


def test_the_merged_kernels_follow_the_formulas():
    lora, dora = (moved(adapted(alpha=6, dora=dora))["middle"] for dora in (False, True))
    kernel = np.asarray(lora.base) + 2 * (np.asarray(lora.B) @ np.asarray(lora.A)).T
    assert_close(lora.dense(), kernel)
    assert_close(dora.dense(), kernel * dora.magnitude / np.linalg.norm(kernel, axis=0))
    assert 0.9 < np.abs(adapted()["middle"].A).max() * 24**0.5 <= 1


def test_no_dense_product_is_formed_and_frozen_leaves_outlast_weight_decay():
    params, x = moved(adapted()), normal(5, 6)
    trained, optimizer = robustlr.trainable(params, parts="B", also="^bias"), optax.adamw(0.1, weight_decay=0.5)
    assert sorted(trained) == ["bias", "late/B", "middle/B"]
    grad = jax.grad(lambda trained: robustlr.factored(mlp)(robustlr.combine(params, trained), x).sum())
    products = [e for e in equations(jax.make_jaxpr(grad)(trained).jaxpr) if e.primitive.name == "dot_general"]
    assert not {e.outvars[0].aval.shape for e in products} & {(24, 30), (30, 24)}
    step = jax.jit(lambda t: optax.apply_updates(t, optimizer.update(grad(t), optimizer.init(t), t)[0]))
    after = robustlr.combine(params, step(trained))
    assert after["middle"].base is params["middle"].base and after["middle"].A is params["middle"].A
    assert (after["middle"].B != params["middle"].B).all()


def test_dropout_touches_the_adapter_alone_and_keeps_the_mean():
    adapter = robustlr.LoRA(10 * jnp.eye(4), jnp.eye(4), jnp.eye(4))
    noisy = jax.jit(
        lambda w: robustlr.factored(lambda w, x: x @ w)(robustlr.adapter_dropout(KEY, w, 0.2), jnp.ones((5000, 4)))
    )
    y = np.asarray(noisy(adapter))
    assert set(y.ravel()) == {10, 11.25} and abs(y.mean() - 11) < 0.02


def test_pissa_holds_the_best_approximation_and_computes_the_same():
    adapter, kernel = adapted(start="pissa", alpha=6)["middle"], np.asarray(mlp_params()["middle"])
    assert_close(adapter.dense(), kernel)
    assert_close(np.linalg.norm(adapter.base), np.linalg.norm(np.linalg.svd(kernel, compute_uv=False)[3:]))
    assert_close(adapter.A @ adapter.A.T, adapter.B.T @ adapter.B)


def test_calibration_finds_the_span_of_the_inputs():
    x = np.asarray(normal(40, 2)) @ np.asarray(normal(2, 6))
    A = robustlr.adapt(KEY, mlp, mlp_params(), x[:1], rank=2, where="first", calibration=x)["first"].A
    assert_close(x @ A.T @ A, x)


def test_a_factorised_kernel_takes_an_adapter():
    x = normal(5, 6)

    @jax.jit
    def outputs(params):
        params = robustlr.adapt(KEY, mlp, robustlr.factorize(mlp, params, x, rank=4), x, rank=2, dora=True)
        params = robustlr.combine(params, {path: a + 0.1 for path, a in robustlr.trainable(params).items()})
        return robustlr.factored(mlp)(params, x), mlp(robustlr.densify(params), x)

    assert_close(*outputs(mlp_params()))


def test_mistakes_are_named():
    params, x = adapted(), normal(5, 6)
    for call, message in [
        (lambda: robustlr.adapt(KEY, mlp, mlp_params(), x, rank=2, where="query"), "No kernel was adapted"),
        (lambda: robustlr.adapt(KEY, mlp, params, x, rank=2), "already have adapters"),
        (lambda: robustlr.factorize(mlp, params, x, rank=2), "or adapted"),
        (lambda: robustlr.trainable(mlp_params()), "nothing to train"),
        (lambda: robustlr.trainable(params, also="head"), "matches no plain parameter"),
        (lambda: robustlr.combine(params, {"middle/B": jnp.zeros((3, 30))}), r"the shape \(30, 3\)"),
        (lambda: robustlr.LoRA(jnp.ones((4, 5)), jnp.ones((4, 2)), jnp.ones((2, 5))).dense(), r"needs A \[r, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
