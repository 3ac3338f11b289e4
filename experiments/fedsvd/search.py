"""Varies `--preset many-rows` one setting at a time, and measures on held-out training sentences of SST-2.

    python -m experiments.fedsvd.search --data SST-2/ --out runs/fedsvd/search

A trial stands in for a private run at a share of its cost. It draws that share of each batch, and adds the whole run's
noise to the mean gradient. So it is NOT PRIVATE at the stated epsilon, and only serves to rank settings.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from experiments.fedsvd import tuning_split
from experiments.fedsvd.studies import MANY_ROWS
from experiments.harness.arguments import chosen_studies, parsed, script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.runs import Options
from experiments.harness.tables import percentages, write_table
from robustlr.runtime import retain_freed_memory
from robustlr.simulation import Clients, FederateConfig, Job, Meter, make_plan

_DRAWN = 102  # Of a batch: a tenth of the preset's.
_TRIALS: dict[str, Options] = {
    "preset": {},
    "rate-1.5": {"learning_rate": 1.5},
    "clip-1": {"clip": 1, "learning_rate": 3},
    "no-momentum": {"server_momentum": 0, "learning_rate": 3},
    "batch-128": {"batch_size": 128, "learning_rate": 0.25},
    "query-value": {"targets": "query|value", "alpha": 64},
    "e5-small-v2": {"model": "intfloat/e5-small-v2"},
}
_SMOKE: Options = {"rounds": 2, "per_round": 1, "batch_size": 24, "max_tokens": 8, "rank": 2, "accountant": "rdp"}
SCALES: dict[str, dict[str, Options]] = {"smoke": {"smoke": _SMOKE}, "cpu": _TRIALS, "paper": _TRIALS}


def trial(config: FederateConfig) -> float:
    """The accuracy on the held-out rows after the last round."""
    plan = make_plan(config)
    assert plan.ledger is not None
    share = min(_DRAWN / plan.config.batch_size, 1)
    clients = Clients(plan, plan.clients, plan.sizes, [share * rate for rate in plan.rates])
    noise = [share * account.noise_multiplier for account in plan.ledger.accounts]
    message, server, sizes = plan.first, jax.jit(plan.federation.server_step), np.array(plan.sizes, np.float32)
    for index, chosen in enumerate(plan.schedule.tolist()):
        jobs = [Job(client, plan.key("clients", index, client), noise[client], None) for client in chosen]
        updates = [update for update, _ in clients.run(message, plan.learning_rate(index), jobs)]
        message = server(plan.key("server", index), plan.params, message, updates, sizes[chosen])
    return Meter(plan)(message, "validation")[1] or 0.0


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/fedsvd/search")
    parser.add_argument("--data", required=True, help="SST-2")
    parser.add_argument("--studies", nargs="+", help="the trials to run")
    with parsed(parser, argv) as arguments:
        retain_freed_memory()
        trials = chosen_studies(SCALES[arguments.scale], arguments.studies)
        data, table = tuning_split.write(arguments.data, arguments.out / "tuning"), []
    for name, changes in trials.items():
        config = FederateConfig(data=(data,), **MANY_ROWS | changes)
        logbook = Logbook(arguments.out / f"{name}.json", MANY_ROWS | changes, ["jax"])
        table.append([name, percentages([logbook.recorded("accuracy", functools.partial(trial, config))])])
    print(write_table(arguments.out / "search", ["Trial", "Held-out sentences %"], table))


if __name__ == "__main__":
    main()
