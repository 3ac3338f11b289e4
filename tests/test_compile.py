import jax
import jax.numpy as jnp
import pytest

from robustlr import _compile


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_a_gpus_options_reach_the_compiler(on_gpu, monkeypatch):
    assert _compile.jit(lambda x: 2 * x)(1.0) == 2
    monkeypatch.setattr(_compile, "GPU_OPTIONS", {"no_such_option": True})
    with pytest.raises(Exception, match="no_such_option"):
        _compile.jit(lambda x: 2 * x)(1.0)


def test_a_program_can_be_part_of_a_users_own(on_gpu):
    double = _compile.jit(lambda x: 2 * x)
    assert jax.jit(double)(1.0) == jax.jit(lambda: double(1.0))() == jax.grad(double)(3.0) == 2
    assert jax.lax.map(double, jnp.ones(1)) == jax.vmap(double)(jnp.ones(1)) == 2
