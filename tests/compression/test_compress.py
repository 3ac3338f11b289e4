import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustlr
from robustlr.compression import Batch, Signal, _moments, analyse, candidates
from robustlr.compression._signals import _through_softmax
from robustlr.weights import factors_in, fold, survey
from tests.helpers import KEY, assert_close, assert_orthonormal, convnet, convnet_params, everything, normal

SCALES = 0.75 ** jnp.arange(16)


def error(model, params, dense, *inputs):
    exact = model(dense, *inputs)
    return float(jnp.linalg.norm(model(robustlr.densify(params), *inputs) - exact) / jnp.linalg.norm(exact))


def plain_svd(model, dense, like, *inputs):
    ranks = {path: weight.S.shape[-2:] for path, weight in factors_in(like).items()}
    options = {"rank": lambda layer: ranks[layer.path], "where": lambda layer: layer.path in ranks}
    return robustlr.factorize(model, dense, *inputs, **options)


def test_a_linear_model_gets_close_to_the_least_error_of_its_rank_which_needs_both_sides():
    after = normal(16, 16, seed=1) * SCALES[::-1, None]

    def model(w, x):
        return x @ w @ after

    w, x = normal(16, 16), normal(4000, 16) * SCALES
    small = robustlr.compress(KEY, model, w, [x[:2000], x[2000:]], compression=0.6, outputs="values")
    values = np.linalg.svd(model(w, x), compute_uv=False)
    least = np.linalg.norm(values[3:]) / np.linalg.norm(values)
    kept = np.linalg.svd(x @ w, full_matrices=False)[2][:3]
    assert small.S.shape == (3, 3)
    assert least <= error(model, small, w, x) < 1.03 * least < 0.8 * error(model, w @ kept.T @ kept, w, x)
    assert_orthonormal(small)


def test_the_gradients_without_labels_have_the_fisher_matrix_as_their_covariance():
    logits = jnp.array([0.3, -1.0, 0.8])
    signs = jnp.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    g, p = _through_softmax(jnp.tile(logits, (8, 1)), signs), jax.nn.softmax(logits)
    assert_close(g.T @ g / 8, jnp.diag(p) - jnp.outer(p, p), 1e-6)
    assert jnp.abs(_through_softmax(jnp.tile(1e3 * logits, (8, 1)), signs)).max() > 0.1


def test_the_kernel_that_matters_more_gets_more_of_the_budget():
    def model(p, x):
        return x @ p["loud"] + 0.05 * x @ p["quiet"]

    dense = {name: normal(16, 16, seed=seed) * SCALES for seed, name in enumerate(("loud", "quiet"))}
    small = robustlr.compress(KEY, model, dense, [normal(500, 16)], compression=0.55, outputs="values")
    assert (small["loud"].S.shape, small["quiet"].S.shape) == ((6, 6), (1, 1))


def tied(p, tokens):
    x, mask = jnp.tanh(p["table"][tokens] @ p["hidden"]), tokens[..., None] > 0
    return x @ p["table"].T * mask


def mixture(p, x):
    def layer(x, p):
        routed = jax.nn.one_hot((x[:, 0] > 0).astype(int), 2)
        return x + jnp.einsum(
            "etd,te->td", jnp.tanh(jnp.einsum("etd,edf->etf", routed.T[..., None] * x, p)), routed
        ), None

    return jax.lax.scan(layer, x, p["experts"])[0]


def recurrent(w, x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w) * SCALES, None), x, length=3)[0]


def zipf(seed):
    return jnp.asarray(np.random.default_rng(seed).zipf(1.6, (60, 10)) % 40)


def photos(seed):
    return normal(128, 1, 1, 1, seed=seed) * jnp.array([1.0, 0.5]) + 0.1 * normal(128, 6, 6, 2, seed=seed)


def skewed(seed):
    return normal(600, 16, seed=seed) * SCALES**2


KINDS = {
    "a tied table": (tied, {"table": normal(40, 16) / 2, "hidden": normal(16, 16) / 4}, zipf, 0.8),
    "scanned experts": (mixture, {"experts": normal(2, 2, 16, 16) / 8}, skewed, 0.6),
    "a shared kernel": (recurrent, normal(16, 16) / 4, skewed, 0.6),
    "convolutions": (convnet, convnet_params(), photos, 0.3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_meets_the_size_and_beats_the_svd_of_its_ranks_on_new_inputs(kind):
    model, dense, inputs, share = KINDS[kind]
    small = robustlr.compress(KEY, model, dense, iter([inputs(0), inputs(1)]), compression=0.5, outputs="values")
    x = inputs(2)
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(p)) for p in (fold(small, survey(model, small, [x])), dense)]
    assert 0.4 * sizes[1] < sizes[0] <= 0.5 * sizes[1]
    assert error(model, small, dense, x) < share * error(model, plain_svd(model, dense, small, x), dense, x)


def test_padding_changes_nothing_and_neither_do_several_passes(monkeypatch):
    def model(p, x, mask, scale):
        return jnp.tanh(x @ p["a"]) @ p["b"] * mask[:, None] * scale

    dense, x, mask = {"a": normal(16, 16) / 4, "b": normal(16, 16, seed=1)}, skewed(0), jnp.arange(600) < 400
    plain = robustlr.compress(KEY, model, dense, [(x, mask, 2)], compression=0.5)
    monkeypatch.setattr(_moments, "_ENTRIES_AT_ONCE", 1)
    padded = robustlr.compress(KEY, model, dense, [(x.at[400:].set(normal(200, 16)), mask, 2)], compression=0.5)
    assert_close(robustlr.densify(padded), robustlr.densify(plain))


def test_a_kernel_behind_a_stopped_gradient_keeps_its_share():
    def model(p, x):
        return jax.lax.stop_gradient(x @ p["frozen"]) + x @ p["trained"]

    dense = dict.fromkeys(("frozen", "trained"), normal(16, 16))
    small = robustlr.compress(KEY, model, dense, [skewed(0)], compression=0.5, outputs="values")
    assert min(len(weight.S) for weight in small.values()) >= 3


def test_a_loss_of_ones_own_decides_what_is_kept():
    w, x = normal(16, 16), normal(300, 16)
    small = robustlr.compress(KEY, jnp.dot, w.T, [x.T], compression=0.85, outputs=lambda y, x: y[5] ** 2)
    assert_close(small.dense()[5], w.T[5], 0.01)


BUDGETS = {
    measure: candidates(convnet, convnet_params(), [photos(0)[:1]], measure=measure, where=everything)
    for measure in ("parameters", "multiply_adds")
}


@given(st.sampled_from(list(BUDGETS)), st.floats(0, 1), st.integers(0, 99))
def test_the_ranks_fit_any_size_and_no_neighbouring_ones_are_as_small_and_better(measure, share, seed):
    budget, rng = BUDGETS[measure], np.random.default_rng(seed)
    layouts = {path: usage.layout for path, usage in budget.usages.items()}
    worths = {path: rng.lognormal(0, 2) * rng.uniform(0.5, 0.9) ** np.arange(20.0) for path in layouts}
    for path, layout in layouts.items():
        own, sides = worths[path], (layout.n_in, layout.n_out)
        worths[path] = np.outer(own[: sides[0]], own[: sides[1]]) if layout.window else own[: min(sides)]

    def loss(ranks):
        kept = (worths[path][tuple(map(slice, pair[: worths[path].ndim]))].sum() for path, pair in ranks.items())
        return sum(worths[path].sum() for path in ranks) - sum(kept)

    size = budget.least + share * (budget.dense - budget.least)
    ranks = budget.ranks(worths, size)
    assert budget.size(ranks) <= size
    for _ in range(50):
        steps = {path: rng.integers(-1, 2, 2) if layouts[path].window else rng.integers(-1, 2) for path in ranks}
        other = {path: tuple(np.maximum(np.add(ranks[path], steps[path]), 1).tolist()) for path in ranks}
        cheaper = all(budget.size({path: pair}) < budget.dense for path, pair in other.items())
        if measure == "parameters" and cheaper and budget.size(other) <= budget.size(ranks):
            assert loss(other) >= loss(ranks) - 1e-9


@pytest.mark.slow
def test_a_budget_of_multiply_adds_is_met():
    dense, x = convnet_params(), photos(0)
    small = robustlr.compress(KEY, convnet, dense, [x], compression=0.5, measure="multiply_adds")
    listed = robustlr.layers(convnet, small, x[:1])
    cores = sum(layer.rank[0] ** 2 for layer in listed if layer.rank and not layer.window)
    share = (sum(layer.multiply_adds for layer in listed) - cores) / sum(layer.dense_multiply_adds for layer in listed)
    assert 0.4 < share <= 0.5


def test_a_stack_meets_a_budget_of_multiply_adds_at_the_rank_that_it_runs_at():
    def model(w, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, w)[0]

    budget = candidates(model, normal(6, 64, 64), [normal(1, 64)], measure="multiply_adds")
    worths = {path: 0.9 ** np.arange(64.0) * (1000 if path == "0" else 1) for path in budget.usages}
    assert list(budget.ranks(worths, 0.3 * budget.dense).values()) == [(int(0.3 * 64 / 2),) * 2] * 6


def test_a_kernel_that_the_class_token_reads_is_worth_what_it_adds_to_the_outputs():
    def model(p, x):
        tokens = x @ p["token"]
        return tokens[:, 0] + tokens.mean(1) / 100 + x[:, 1] @ p["plain"]

    rng = np.random.default_rng(0)
    dense, x = dict.fromkeys(("token", "plain"), normal(8, 8)), rng.normal(size=(400, 50, 8)).astype("f4")
    usages = candidates(model, dense, [x]).usages
    analysis = analyse(KEY, Signal(model, "values"), dense, [Batch.of((x,))], usages)
    for worth in analysis.worths().values():
        assert worth.sum() / len(x) == pytest.approx(float(np.sum(dense["plain"] ** 2)), rel=0.15)
    assert not analysis.reads_all_rows


X = normal(9, 16)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"compression": 0.9}, ValueError, "at most 0.875 for this model, which keeps 32 of its 256 parameters"),
        ({"compression": 1.0}, ValueError, "compression must be"),
        ({"batches": X}, TypeError, r"pass \[x\]"),
        ({"batches": []}, ValueError, "got none"),
        ({"batches": itertools.repeat(X)}, ValueError, "more than 10,000"),
        ({"batches": [X / 0]}, ValueError, "batches must be finite"),
        ({"outputs": "labels"}, ValueError, "outputs must be one of"),
        ({"key": 0}, TypeError, "key must be a random key"),
        ({"params": normal(16, 16) / 0}, ValueError, "params must be finite"),
        ({"apply_fn": lambda w, x: (x @ w).argmax(-1)}, ValueError, "must return floats"),
    ],
)
def test_mistakes_are_named(changes, kind, message):
    arguments = {"key": KEY, "apply_fn": lambda w, x: x @ w, "params": normal(16, 16), "batches": [X]}
    with pytest.raises(kind, match=message):
        robustlr.compress(**arguments | {"compression": 0.5} | changes)


@pytest.mark.parametrize("width", [3, 4, 11])
def test_a_moment_in_blocks_is_the_whole_product(width, monkeypatch):
    monkeypatch.setattr(_moments, "_WIDEST_BLOCK", 3)
    rows = np.asarray(normal(20, width))
    assert_close(_moments._gram(rows), rows.T @ rows)
