import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.scale import depth, llama, wikitext
from experiments.scale.collectives import bytes_delivered
from experiments.scale.decoder import Decoder
from tests.helpers import KEY, assert_close
from tests.text import reviews


@pytest.mark.cpu
def test_collectives_count_once_for_each_round_of_their_loop_and_a_conditional_at_its_most():
    def program(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: x * jax.lax.psum(x, "d"), x)
        return jax.lax.cond(x.sum() > 0, lambda: jnp.sin(jax.lax.all_gather(x, "d")).sum(0), lambda: x)

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    compiled = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")))
    assert bytes_delivered(compiled.lower(jnp.ones(4 * 7)).compile().as_text()) == (5 + 4) * 7 * 4


def test_the_decoder_does_not_see_later_tokens():
    model = Decoder(16, 2, 24, 2, 10)
    first, second = jax.jit(lambda x: model(model.first_params(KEY, None), x))(jnp.array([[1, 2, 3], [1, 2, 4]]))
    assert_close(first[:2], second[:2])
    assert not np.allclose(first[2], second[2])


@pytest.mark.benchmark
@pytest.mark.cpu
def test_the_scripts_write_their_tables(tmp_path):
    for name in ("train", "test"):
        (tmp_path / f"{name}.txt").write_text("".join(f"{row['text']}\n" for row in reviews(3000)))
    arguments = ["--scale", "smoke", "--out", str(tmp_path)]
    depth.main(arguments), llama.main(arguments), wikitext.main([*arguments, "--data", str(tmp_path)])
    times, sizes, runs = (
        json.loads((tmp_path / f"{n}.json").read_text())["results"] for n in ("depth", "llama", "wikitext")
    )
    assert len(times) == 2 and all(min(step.values()) > 0 for step in sizes.values())
    dense, small, narrow = (run for name, run in runs.items() if name != "costs")
    assert dense["parameters"] > narrow["parameters"] >= small["parameters"] and small["test"] < 300
