"""Compiles training steps for a TPU v5e slice of 16 chips, and reports the memory of one chip. It needs no TPU.

    make tpu-compile

libtpu would look for a cloud's metadata server, so that target keeps it in an environment of its own, switches the
lookup off, and runs this without a network. The same command again resumes.
"""

import functools
import os
import socket
import time
from collections.abc import Sequence
from importlib import metadata

from jax.experimental import topologies

from experiments.accelerators.steps import LARGE, METHODS, Builder
from experiments.harness.arguments import script_parser
from experiments.harness.names import digest
from experiments.harness.records import Record, Workspace
from experiments.harness.tables import write_table

SCALES = {"smoke": METHODS, "paper": METHODS | LARGE}


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/v5e")
    parser.set_defaults(scale="paper")
    arguments = parser.parse_args(argv)
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this must run without a network; use make tpu-compile")

    rows = []
    for name, build in SCALES[arguments.scale].items():
        if record := Workspace(arguments.out).recorded(f"v5e-{digest(name)}", functools.partial(_compile, build)):
            gibibytes = (f"{record[part] / 2**30:.2f}" for part in ("held", "temporary"))
            rows.append([name, *gibibytes, f"{record['seconds']:.0f}"])
        header = ["Step", "Arguments and results, GiB a chip", "Temporaries, GiB a chip", "Seconds to compile"]
        table = write_table(arguments.out / "v5e", header, rows)
    print(table)


def _compile(build: Builder) -> Record:
    function, shapes = build(topologies.get_topology_desc("v5e:4x4", "tpu").devices)
    began = time.monotonic()
    memory = function.lower(*shapes).compile().memory_analysis()
    return {
        "held": memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
        "seconds": round(time.monotonic() - began, 1),
        "versions": {name: metadata.version(name) for name in ("jax", "libtpu")},
    }


if __name__ == "__main__":
    main()
