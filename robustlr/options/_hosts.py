"""The options by which a process joins a job of several."""

import dataclasses

from robustlr.options._fields import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostOptions(Options):
    """Several hosts."""

    distributed: bool | None = option("join the other processes of a TPU pod or a Slurm job", switch=True)
    coordinator: str | None = option("in its place, HOST:PORT of the first process")
    processes: int | None = option("with that, how many there are")
    process_id: int | None = option("and this one's number, from 0", low=0)
