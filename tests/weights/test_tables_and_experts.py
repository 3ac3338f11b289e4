"""Embedding tables and experts as factors, as adapters and under `dlrt`, each against the dense model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from tests.helpers import KEY, assert_close, equations, everything, normal

TOKENS = jnp.array([[3, 0, 22, 7], [1, 1, 29, 5]])


def tied(p, tokens):
    return jnp.tanh(jnp.tanh(p["table"][tokens] @ p["a"]) @ p["b"]) @ p["table"].T


def experts(p, x):
    hidden = jnp.tanh(jnp.einsum("ced,edf->efc", x, p["up"]))
    return jax.vmap(jnp.matmul)(p["down"], hidden)


def scanned_experts(w, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(jnp.einsum("ecd,edf->ecf", x, w)), None), x, w)[0]


TIED = {"table": normal(30, 12) / 3, "a": normal(12, 14) / 3, "b": normal(14, 12) / 3}
MODELS = {
    "tied": (tied, TIED, TOKENS),
    "columns": (lambda w, tokens: jnp.take(w, tokens, axis=1), normal(12, 30), TOKENS),
    "one by one": (jax.vmap(jax.vmap(lambda w, i: w[i], (None, 0)), (None, 0)), normal(30, 12), TOKENS),  # Equinox
    "experts": (experts, {"up": normal(3, 12, 14) / 3, "down": normal(3, 11, 14) / 3}, normal(5, 3, 12)),
    "scanned experts": (scanned_experts, normal(2, 3, 12, 12) / 3, normal(3, 5, 12)),
}


@pytest.mark.parametrize("name", MODELS)
def test_factors_of_unequal_ranks_and_adapters_equal_their_dense_form(name):
    model, dense, x = MODELS[name]
    factors = robustlr.factorize(model, dense, x, rank=lambda layer: 2 + layer.path.endswith("1"), where=everything)
    adapted = robustlr.adapt(KEY, model, dense, x, rank=2, dora=True, where=everything)
    adapted = robustlr.combine(adapted, {path: a + 0.1 for path, a in robustlr.trainable(adapted).items()})
    for params in (factors, adapted):
        assert_close(jax.jit(robustlr.factored(model))(params, x), model(robustlr.densify(params), x))
    shapes = {leaf.shape[-2:] for leaf in jax.tree.leaves(dense)}
    traced = equations(jax.make_jaxpr(robustlr.factored(model))(factors, x).jaxpr)
    assert not shapes & {var.aval.shape[-2:] for eqn in traced for var in eqn.outvars}


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_dlrt_finds_a_target_of_its_rank(name):
    model, dense, x = MODELS[name]
    options = {"rank": 2, "where": everything}
    target = model(robustlr.densify(robustlr.factorize(model, dense, x, **options)), x)
    params = robustlr.initialize(KEY, model, dense, x, **options)
    optimizer = robustlr.optim.dlrt(optax.adam(0.03), beta=0.0, tolerance=0.0, coefficient_steps=4)

    @jax.jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((robustlr.factored(model)(p, x) - target) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = optimizer.init(params), []
    for _ in range(200):
        params, state, loss = step(params, state)
        losses.append(loss)
    assert losses[-1] < 0.1 * min(losses[0], jnp.mean(target**2))


def test_an_index_out_of_range_gives_what_the_dense_table_gives():
    def model(w, tokens):
        return w[tokens], jnp.take(w, tokens, axis=0), jax.vmap(lambda i: w[i])(tokens)

    tokens = jnp.array([-1, 99])
    weight = robustlr.factorize(model, TIED["table"], tokens, rank=3, where=everything)
    np.testing.assert_allclose(robustlr.factored(model)(weight, tokens), model(weight.dense(), tokens), atol=1e-5)


def test_by_default_a_table_stays_dense_and_a_tied_one_is_the_last_layer():
    reasons = [layer.reason for layer in robustlr.layers(tied, TIED, TOKENS, rank=2)]
    assert reasons == ["it is an embedding table", None, None]


def test_the_rows_add_up_to_all_the_products():
    def model(p, tokens):
        x = jnp.einsum("ecd,edf->ecf", p["table"][tokens], p["experts"])
        return jnp.einsum("ecf,ekf->eck", x, x), x @ p["scaled"].clip(0)

    params = {"table": normal(30, 12), "experts": normal(2, 12, 14), "scaled": normal(14, 9)}
    listed = robustlr.layers(model, params, TOKENS)
    assert [layer.multiply_adds for layer in listed] == [0, 4 * 12 * 14, 4 * 12 * 14, 0, 2 * 4 * 4 * 14 + 8 * 14 * 9]
    assert [layer.kind for layer in listed] == ["table", "matrix", "matrix", "matrix", "other"]


def test_compact_without_a_state_drops_only_the_spare_capacity():
    params = robustlr.factorize(tied, TIED, TOKENS, rank=3)
    small = robustlr.optim.compact(params)
    assert (params["a"].S.shape, small["a"].S.shape) == ((6, 6), (3, 3))
    assert_close(robustlr.densify(small), robustlr.densify(params))


def test_experts_that_are_picked_by_index_are_no_table():
    def model(w, x):
        return jnp.einsum("bd,bdh->bh", x, w[x[:, :4].argmax(-1)])

    (layer, _) = robustlr.layers(model, normal(4, 12, 12), normal(5, 12), where=everything)
    assert layer.kind == "matrix" and "whole rows of a matrix" in layer.reason


def test_a_stack_costs_what_it_runs_at_and_a_stack_of_vectors_counts_once():
    def model(p, x):
        return jax.lax.scan(lambda x, p: (x @ p["w"] * (x @ p["gate"])[:, None], None), x, p)[0]

    dense, x = {"w": normal(3, 12, 12), "gate": normal(3, 12)}, normal(1, 12)
    ranks = dict.fromkeys(("rank", "capacity"), lambda layer: 4 if layer.path == "w/1" else 1)
    params = robustlr.factorize(model, dense, x, **ranks)
    assert sum(layer.multiply_adds for layer in robustlr.layers(model, params, x)) == 3 * (2 * 12 * 4 + 4 * 4 + 12)


def test_factors_under_an_adapter_are_listed_as_factors():
    params = robustlr.factorize(tied, TIED, TOKENS, rank=3)
    adapted = robustlr.adapt(KEY, tied, params, TOKENS, rank=2, where="a|b")
    assert robustlr.layers(tied, adapted, TOKENS) == robustlr.layers(tied, params, TOKENS)
