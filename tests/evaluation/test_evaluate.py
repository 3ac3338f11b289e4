import functools
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from robustlr import attacks, training
from robustlr.evaluation import _evaluate
from robustlr.evaluation._batches import Batches
from robustlr.store._digest import digest
from tests.attacks.linear import assert_honest, digits, linear
from tests.helpers import KEY, ROOT, assert_close

PARAMS, X, Y = digits()
X, Y = X[:61], Y[:61]
# The weak Square goes first, so that it has examples to break in several of its runs.
OPTIONS = {"norm": "l2", "eps": 0.5, "ensemble": ["square", "apgd-t"]}


def evaluate(**change):
    arguments = {"key": KEY, "apply_fn": linear, "params": PARAMS, "x": X, "y": Y, "batch_size": 16, "progress": False}
    return training.evaluate(**arguments | OPTIONS | change)


@pytest.fixture(scope="module")
def whole():
    return evaluate()


@pytest.fixture
def attempts(monkeypatch):
    """The indices of every batch that is attacked."""
    seen, attempt = [], Batches.attempt
    monkeypatch.setattr(Batches, "attempt", lambda self, *args: seen.append(args[1]) or attempt(self, *args))
    return seen


def test_the_result_is_the_pure_function_s_whatever_the_batch_size(whole):
    pure = jax.jit(functools.partial(attacks.autoattack, KEY, linear, **OPTIONS))(PARAMS, X, Y)
    assert_close(whole, pure, 1e-5)
    assert whole.accuracies["clean"] > whole.accuracies["square"] > whole.accuracies["apgd-t"] > 0
    assert_honest(whole, linear, PARAMS, X, Y, "l2", 0.5)


def test_broken_examples_cost_nothing_and_batches_are_full(whole, attempts):
    evaluate()
    runs = np.bincount(np.concatenate(attempts), minlength=len(X))
    assert np.all(runs[whole.robust] == 20 + 9) and not runs[whole.survived == 0].any()
    assert np.median(runs[whole.survived == 1]) < 5 and runs.sum() > 0.8 * 16 * len(attempts)


def test_new_weights_radii_and_survivors_compile_nothing(whole, caplog):
    with jax.log_compiles():
        assert evaluate(params=jax.tree.map(lambda p: 2 * p, PARAMS), eps=5, x=X[:20], y=Y[:20]).accuracy == 0
        assert evaluate(eps=0, x=X[:1], y=Y[:1]).accuracy == 1
        jax.jit(lambda: KEY)()
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.cpu
@pytest.mark.slow
def test_the_cores_of_one_device_take_a_batch_each(whole, attempts, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(_evaluate, "_cores", lambda: 3)
    assert_close(evaluate(batch_size=22), whole, 1e-5)
    assert max(map(len, attempts)) == 3 * 7
    with jax.enable_x64():
        wide = evaluate(x=np.float64(X), ensemble=[attacks.fgsm])
    assert 0.4 < wide.perturbation.max() <= 0.5 and np.any(wide.adversarial != np.float32(wide.adversarial))


@pytest.mark.parametrize("batches", [7, 60])
def test_an_interrupted_evaluation_resumes_to_the_same_result(whole, attempts, batches, tmp_path, monkeypatch):
    def stop(self, *args, attempt=Batches.attempt):
        if len(attempts) == batches:
            raise KeyboardInterrupt
        return attempt(self, *args)

    evaluate()
    unbroken = len(attempts)
    attempts.clear()
    monkeypatch.setattr(_evaluate, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batches, "attempt", stop)
        evaluate(folder=tmp_path)
    for _ in range(2):
        assert_close(evaluate(folder=tmp_path), whole, 0)
        assert len(attempts) == unbroken


def test_without_its_points_an_evaluation_stores_no_input_and_resumes_to_the_same_figures(whole, tmp_path, monkeypatch):
    def stop(self, search, index, run, carried, attempt=Batches.attempt):
        if run.max() == 5:
            assert carried
            raise KeyboardInterrupt
        return attempt(self, search, index, run, carried)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_evaluate, "SAVE_SECONDS", 0)
        patch.setattr(Batches, "attempt", stop)
        evaluate(folder=tmp_path, save_points=False)
    assert not np.load(tmp_path / "progress.npz")["carried"].size
    np.testing.assert_array_equal(evaluate(folder=tmp_path, save_points=False).survived, whole.survived)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["progress.npz"]


def nearest_mean():
    """Weights that are the same on every machine, to the bit."""
    w = np.float32([np.round(8 * X[label == Y].mean(0).ravel()) / 8 for label in range(10)])
    return {"w": w.T, "b": -np.square(w).sum(1) / 2}


def test_an_evaluation_stored_half_done_in_format_1_resumes(attempts, tmp_path):
    resumed = evaluate(
        params=nearest_mean(), folder=shutil.copytree(ROOT / "tests/stored/evaluation-1", tmp_path / "e")
    )
    rest = len(attempts)
    np.testing.assert_array_equal(resumed.robust, evaluate(params=nearest_mean()).robust)
    assert 0 < rest < len(attempts) - rest
    assert_honest(resumed, linear, nearest_mean(), X, Y, "l2", 0.5)


def test_a_folder_of_another_call_is_refused_and_left_alone(tmp_path):
    evaluate(folder=tmp_path, eps=5)
    before = (tmp_path / "progress.npz").read_bytes()
    others = {"eps": 4}, {"key": jax.random.key(1)}, {"y": Y[::-1]}, {"apply_fn": lambda p, x: -linear(p, x)}
    no_gradient = {"apply_fn": lambda p, x: linear(p, jax.lax.stop_gradient(x))}
    for change in (*others, no_gradient, {"ensemble": "quick"}, {"params": PARAMS | {"b": PARAMS["b"] + 1e-4}}):
        with pytest.raises(ValueError, match="another model, key, data or options"):
            evaluate(**{"folder": tmp_path, "eps": 5} | change)
    assert (tmp_path / "progress.npz").read_bytes() == before
    for name in ("points.npy", "progress.npz"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
        with pytest.raises(ValueError, match=f"{name}' is missing or damaged"):
            evaluate(folder=tmp_path, eps=5)
    (tmp_path / "progress.npz").unlink()
    with pytest.raises(ValueError, match="not an evaluation"):
        evaluate(folder=tmp_path)


@pytest.mark.slow
def test_any_attack_is_a_stage_whose_draws_ignore_the_batch_size():
    too_far = lambda *args, eps, **options: attacks.fgsm(*args, eps=3 * eps, **options)
    stages = [*(functools.partial(attacks.pgd, steps=2, step_size=size) for size in (0.1, 0.2)), too_far]
    small, large = (evaluate(ensemble=stages, batch_size=size) for size in (3, 64))
    assert_close(small, large, 1e-6)
    assert small.attack == "pgd+pgd-2+lambda" and set(small.broken_by) == {*small.stages, None}
    assert_honest(small, linear, PARAMS, X, Y, "l2", 0.5)
    other = lambda *args, **options: attacks.pgd(*args, **options)
    assert digest(other) != digest(too_far)


def test_flax_models_in_training_mode_are_told_so():
    stateful = nnx.Sequential(nnx.BatchNorm(64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    norm, flat = linen.BatchNorm(use_running_average=False), X.reshape(-1, 64)
    for apply_fn, params in (lambda model, x: model(x), stateful), (norm.apply, norm.init(KEY, flat)):
        with pytest.raises(ValueError, match=r"BatchNorm and dropout .* training mode"):
            evaluate(apply_fn=apply_fn, params=params, x=flat)


@pytest.mark.slow
def test_a_module_that_is_closed_over_is_attacked_as_it_is_now(capsys):
    norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    apply_fn = lambda params, x: linear(params, nnx.clone(norm)(x))
    options = {"apply_fn": apply_fn, "ensemble": ["apgd-ce"], "progress": True}
    assert [finding.name for finding in evaluate(**options).warnings] == ["batch_dependent"]
    assert "BatchNorm left in training mode" in capsys.readouterr().err
    norm.eval()
    assert evaluate(**options).warnings == ()
    assert "if no example breaks" in capsys.readouterr().err


def test_non_finite_gradients_are_reported():
    result = evaluate(apply_fn=lambda p, x: linear(p, jnp.sqrt(x) ** 2), ensemble=["apgd-ce"])
    assert (
        "nonfinite_gradients" in [finding.name for finding in result.warnings] and np.isfinite(result.adversarial).all()
    )


@pytest.mark.slow
def test_memory_beyond_the_result_does_not_grow_with_the_examples(tmp_path):
    params = {"w": np.random.default_rng(0).normal(size=(4096, 3)).astype(np.float32), "b": np.zeros(3, np.float32)}

    def extra(examples):
        x = np.random.default_rng(0).random((examples, 64, 64, 1), np.float32)
        y, options = linear(params, x).argmax(-1), {"ensemble": [attacks.fgsm], "folder": tmp_path / str(examples)}
        tracemalloc.start()
        result = evaluate(params=params, x=x, y=y, norm="linf", eps=0.1, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.accuracy < 0.01
        assert all(len(array) <= 16 for array in jax.live_arrays() if array.shape[1:] == x.shape[1:])
        return peak - x.nbytes

    extra(16)
    assert extra(1024) - extra(128) < 0.05 * (1024 - 128) * 4096 * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.eye(10, dtype=int)[Y]}, "one-hot"),
        ({"y": Y[:5]}, "y must be 61 integer labels"),
        ({"x": np.uint8(255 * X)}, "Divide integer pixels by 255"),
        ({"x": np.concatenate([X[:-1], X[-1:] - 1])}, "x must lie within bounds"),
        ({"x": X[:0], "y": Y[:0]}, "non-empty"),
        ({"ensemble": [functools.partial(attacks.autoattack, ensemble="quick")]}, "cannot be called 'autoattack'"),
        ({"ensemble": "rand"}, "pass stochastic=True"),
        ({"bounds": (np.zeros(3), np.ones(3))}, "bounds must broadcast"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"apply_fn": lambda p, x: (linear(p, x), None)}, "only the logits"),
        ({"apply_fn": None}, "apply_fn must be a function"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(folder=tmp_path / "progress", **change)
    assert not (tmp_path / "progress").exists()
