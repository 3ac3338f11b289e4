"""Measures how long a private site of each size waits before it answers, with the default options.

    python -m experiments.federation.waits --data SST-2/ --out runs/waits

Each person has one text. Run it while nothing else runs. --out must be new.
"""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from experiments.federation.parties import COORDINATOR, Parties
from experiments.federation.rounds import write_sites
from experiments.harness.arguments import parsed, script_parser
from experiments.harness.tables import write_table

SCALES = {"smoke": (1, [10_000]), "cpu": (5, [300, 1000, 10_000]), "paper": (20, [300, 1000, 10_000])}  # Rounds, sizes.
_UNITS = {"Rows": [], "People": ["--person-column", "who"]}


def mean_wait(folder: Path, data: dict[str, Path], flags: Sequence[str], rounds: int) -> float:
    parties = Parties(folder / "run", folder, data, [], ["--epsilon", "6", *flags])
    with parties.running():
        parties.wait_until(lambda: parties.rounds() >= rounds)
    return statistics.mean(parties.waits("north")[:rounds])


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/waits")
    parser.add_argument("--data", required=True, help="SST-2, or as many other texts with a dev part")
    with parsed(parser, argv) as arguments:
        if (out := arguments.out).exists():
            raise ValueError(f"--out must be new, and {out} exists")
        sites = write_sites(arguments.data, out)
    (rounds, sizes), table = SCALES[arguments.scale], {unit: [unit] for unit in _UNITS}
    with (sites["north"] / "train.jsonl").open(encoding="utf-8") as rows:
        lines = [json.dumps(json.loads(row) | {"who": f"p{place}"}) + "\n" for place, row in enumerate(rows)]
    for size in sizes:
        data = {"north": out / f"{size}.jsonl", COORDINATOR: sites[COORDINATOR]}
        data["north"].write_text("".join(lines[:size]), encoding="utf-8")
        for unit, flags in _UNITS.items():
            table[unit].append(f"{mean_wait(out / f'{unit}-{size}', data, flags, rounds):.1f} s")
    print(write_table(out / "waits", ["The site protects", *(f"{size:,}" for size in sizes)], list(table.values())))


if __name__ == "__main__":
    main()
