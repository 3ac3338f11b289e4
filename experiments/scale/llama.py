"""Compiles, and does not run, a training step of Llama-7B's shape under FSDP on many simulated devices.

python -m experiments.scale.llama --scale paper --out runs/scale
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.harness.arguments import script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.tables import write_table
from experiments.scale.collectives import bytes_delivered
from experiments.scale.decoder import Decoder, optimizer_for, step_of
from robustlr.runtime import shardings


class Scale(NamedTuple):
    model: Decoder
    tokens: int  # On each device.
    rank: int
    devices: tuple[int, ...]


SCALES = {
    "smoke": Scale(Decoder(32, 2, 64, 2, 64, tied=False), 8, 4, (4,)),
    "paper": Scale(Decoder(4096, 32, 11_008, 32, 32_000, tied=False, dtype="bfloat16"), 2048, 256, (64, 256)),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/scale")
    parser.set_defaults(scale="paper")
    arguments = parser.parse_args(argv)
    scale = SCALES[arguments.scale]
    if jax.config.jax_num_cpu_devices < max(scale.devices):  # type: ignore[attr-defined]
        jax.config.update("jax_num_cpu_devices", max(scale.devices))
    book, rows = Logbook(arguments.out / "llama.json", {"scale": arguments.scale}, ["jax"]), []
    kinds = {
        "Dense AdamW": (None, False),
        "dlrt, 9 steps of 10": (scale.rank, False),
        "dlrt, the tenth": (scale.rank, True),
    }
    for count, (name, kind) in itertools.product(scale.devices, kinds.items()):
        found = book.recorded(f"{name}, {count}", functools.partial(_compiled, scale, count, *kind))
        rows.append([str(count), name, *(f"{found[part] / 1e9:.2f}" for part in ("held", "temporary", "delivered"))])
    header = ["Devices", "Step, compiled only", "Weights and optimizer, GB", "Temporaries, GB", "Received, GB"]
    print(write_table(arguments.out / "llama", header, rows))


def fsdp_step(scale: Scale, devices: Sequence[Any], rank: int | None, bases: bool) -> tuple[Any, Any]:
    """The step and its arguments' shapes. Arrays are split as by `--mesh fsdp=N`, and each device has one sequence."""
    mesh = jax.sharding.Mesh(np.array(devices), ("fsdp",))
    rows, optimizer = jax.NamedSharding(mesh, jax.P("fsdp")), optimizer_for(rank, 1e-3)
    params = jax.eval_shape(functools.partial(scale.model.first_params, rank=rank), jax.random.key(0))
    places = shardings(trained := (params, jax.eval_shape(optimizer.init, params)), mesh)
    step = step_of(dataclasses.replace(scale.model, rows=rows), optimizer, bases=bases)
    tokens = jax.ShapeDtypeStruct((len(devices), scale.tokens + 1), "int32")
    return jax.jit(step, in_shardings=(places, rows), out_shardings=places, donate_argnums=0), (trained, tokens)


def _compiled(scale: Scale, count: int, rank: int | None, bases: bool) -> dict[str, int]:
    function, shapes = fsdp_step(scale, jax.devices("cpu")[:count], rank, bases)
    program = function.lower(*shapes).compile()
    memory = program.memory_analysis()
    return {
        "held": memory.argument_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "delivered": bytes_delivered(program.as_text()),
    }


if __name__ == "__main__":
    main()
