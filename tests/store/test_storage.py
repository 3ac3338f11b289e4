import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import training
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal


def state_at(rank):
    params = robustlr.factorize(mlp, mlp_params(), normal(1, 6), rank=rank)
    return params, robustlr.optim.dlrt(optax.adam(0.1)).init(params)


def test_parameters_and_optimizer_state_restore_into_a_template_of_other_shapes(tmp_path):
    training.save(tmp_path / "saved", state_at(5))
    assert_close(training.restore(tmp_path / "saved", state_at(2)), state_at(5), 0)


def test_an_optimizer_s_state_may_mask_factors(tmp_path):
    params = {"w": robustlr.LowRank(jnp.eye(4, 2), jnp.eye(2), jnp.eye(3, 2))}
    state = optax.masked(optax.trace(0.9), {"w": robustlr.LowRank(False, True, False)}).init(params)
    training.save(tmp_path / "state", optax.tree.ones_like(state))
    assert training.restore(tmp_path / "state", state).inner_state.trace["w"].S.sum() == 4


def test_keys_narrow_types_and_odd_names_survive(tmp_path):
    tree = {"a.b": KEY, "c d": jnp.ones(2, jnp.bfloat16), "e": [np.int8(3)]}
    training.save(tmp_path / "saved", tree)
    restored = training.restore(tmp_path / "saved", jax.eval_shape(lambda: tree))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and bool(jnp.all(a == b)), restored, tree))


def test_mistakes_are_refused_and_nothing_is_overwritten(tmp_path):
    training.save(tmp_path / "saved", mlp_params())
    with pytest.raises(ValueError, match="must be a new folder"):
        training.save(tmp_path / "saved", state_at(2))
    with pytest.raises(ValueError, match="only the checkpoint has 'late'"):
        training.restore(tmp_path / "saved", state_at(2)[0])
    with pytest.raises(ValueError, match="missing or damaged"):
        training.restore(tmp_path / "absent", mlp_params())
    assert_close(training.restore(tmp_path / "saved", mlp_params()), mlp_params(), 0)


def test_a_template_of_another_model_is_refused(tmp_path):
    def weights(product, bias):
        params = {"w": normal(8, 8), "b": normal(bias)}
        return robustlr.factorize(lambda p, x: product(p["w"], x), params, normal(1, 8), rank=2, where="w")

    training.save(tmp_path / "saved", weights(lambda w, x: x @ w, 8))
    with pytest.raises(ValueError, match=r"'b' has the shape \(8,\), not \(9,\)"):
        training.restore(tmp_path / "saved", weights(lambda w, x: x @ w, 9))
    with pytest.raises(ValueError, match="'w' has another shape or order of axes"):
        training.restore(tmp_path / "saved", weights(lambda w, x: x @ w.T, 8))


def test_wide_leaves_come_back_as_they_were_stored(tmp_path):
    tree = {"tokens": np.int64(3_000_000_000), "best": np.array([1 + 1e-10]), "count": 2**40}
    training.save(tmp_path / "saved", tree)
    restored = training.restore(tmp_path / "saved", tree)
    assert {name: leaf.item() for name, leaf in restored.items()} == tree | {"best": 1 + 1e-10}
    with pytest.raises(ValueError, match="'name' is <U4 .* notes"):
        training.save(tmp_path / "text", {"name": "text"})


@pytest.mark.parametrize("name", ["Project [2024]", "a\\b", "caf\udce9", "50%20 #{1}*?"])
def test_any_folder_s_name_will_do(tmp_path, name):
    training.save(tmp_path / name / "saved", mlp_params())
    assert_close(training.restore(tmp_path / name / "saved", mlp_params()), mlp_params(), 0)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_checkpoint_that_orbax_left_without_its_index_opens(tmp_path):
    training.save(tmp_path / "saved", mlp_params())
    (tmp_path / "saved/arrays/manifest.ocdbt").unlink()
    shutil.rmtree(tmp_path / "saved/arrays/d")
    assert_close(training.restore(tmp_path / "saved", mlp_params()), mlp_params(), 0)


def test_a_flipped_bit_is_noticed(tmp_path):
    tree = {"w": np.random.default_rng(0).integers(2**32, size=10_000, dtype=np.uint32)}  # It does not compress.
    training.save(tmp_path / "saved", tree)
    file = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[20_000] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        training.restore(tmp_path / "saved", tree)
