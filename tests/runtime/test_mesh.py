import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from robustlr import training
from robustlr.runtime import Devices
from robustlr.runtime._mesh import mesh_shape
from tests.helpers import KEY

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    "words", [["fsdp=2", "tensor=4"], ["fsdp=2,tensor=4"], [" Tensor = 4, fsdp=2, "], ["data=2 fsdp=2 tensor=4"]]
)
def test_a_mesh_reads_as_people_type_it_and_the_rest_divides_the_batch(words):
    assert mesh_shape(words, 16, 8) == {"data": 2, "fsdp": 2, "tensor": 4}


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        *((words, "takes sizes for") for words in ("4", "", "model=2", "fsdp=0", "fsdp=-1", "fsdp=2,fsdp=2")),
        *((words, "number of devices, 4") for words in ("fsdp=3", "fsdp=8", "data=1,fsdp=2")),
    ],
)
def test_a_mesh_that_cannot_be_is_refused_before_anything_is_read(mesh, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        training.train(training.Config(data="missing.npz", mesh=mesh), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tensor_parallelism_stays_within_a_host():
    with pytest.raises(ValueError, match="the 4 devices of each host"):
        mesh_shape(["tensor=8"], 8, 4)


@pytest.mark.parametrize(
    ("mesh", "U", "V", "table"),
    [("tensor=4", 64, 32, (24, 64)), ("fsdp=2", 32, 64, (48, 64)), ("fsdp=2 tensor=2", 16, 32, (48, 32))],
)
def test_bases_and_dense_arrays_are_split_and_cores_are_not(mesh, U, V, table):
    def model(params, tokens):
        return jax.lax.scan(lambda x, w: (x @ w @ w.T, None), params["table"][tokens], params["w"])[0]

    shapes = jax.eval_shape(lambda: {"table": jnp.ones((96, 64)), "w": jnp.ones((2, 64, 128))})
    params = robustlr.initialize(KEY, model, shapes, np.arange(2), rank=16, where=lambda layer: layer.kind != "table")
    placed = Devices([mesh]).place((params, robustlr.optim.dlrt(optax.adam(0.1)).init(params)))
    parts = jax.tree.map(lambda x: np.array(x.sharding.shard_shape(x.shape)), placed)
    for tree in (parts[0], optax.tree.get(parts[1], "nu")):
        assert tuple(tree["table"]) == table
        kept = [[2, U, 32], [2, 32, 32], [2, V, 32]] if tree is parts[0] else [[2, 32, 32]]
        assert [shape.tolist() for shape in jax.tree.leaves(tree["w"])] == kept
