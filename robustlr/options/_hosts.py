"""The options that say where a run works: on which hosts, and how it is split over their devices."""

import dataclasses

from robustlr.options._fields import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions(Options):
    """Several hosts."""

    distributed: bool | None = option("join the other processes of a TPU pod or a Slurm job", switch=True)
    coordinator: str | None = option("in its place, HOST:PORT of the first process")
    processes: int | None = option("with that, how many there are")
    process_id: int | None = option("and this one's number, from 0", low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshOptions(Options):
    """A model that is larger than one device."""

    mesh: tuple[str, ...] | None = option(
        "split the weights over devices, as with fsdp=4 tensor=2; the devices left over divide only the batch"
    )
