"""Kills sites and the coordinator at random moments of a private run, and watches the ledgers.

    python -m experiments.federation.kills --out runs/kills

Each party is started again at once. --out must be new.
"""

import random
import time
from collections import Counter
from collections.abc import Sequence

from experiments.federation.parties import COORDINATOR, Parties, write_digits
from experiments.harness.arguments import parsed, script_parser
from experiments.harness.tables import write_table
from robustlr import privacy

HEADER = ["Party", "Kills", "Rounds used", "Updates made", "Charged for", "Limit", "Epsilon", "Times gone back"]
SCALES = {"smoke": (2, 20), "cpu": (20, 600), "paper": (200, 6000)}  # Kills and rounds.
_STEPS, _LONGEST_PAUSE = 2, 20


def main(argv: Sequence[str] | None = None) -> None:
    with parsed(script_parser(__doc__, SCALES, "runs/kills"), argv) as arguments:
        if (out := arguments.out).exists():
            raise ValueError(f"--out must be new, and {out} exists")
    (count, rounds), rng = SCALES[arguments.scale], random.Random(0)
    flags = ["--method", "fedsvd", "--rounds", str(rounds), "--local-steps", str(_STEPS), "--batch-size", "32"]
    parties = Parties(out / "run", out, write_digits(out), [*flags, "--learning-rate", "0.2"])
    kills, highest, setbacks = Counter[str](), Counter[str](), Counter[str]()

    def watched(done: bool) -> bool:
        for name in parties.sites:
            steps = (parties.account(name) or {"steps": 0})["steps"]
            setbacks[name] += steps < highest[name]
            highest[name] = steps
        return done or parties.is_over()

    def pause(seconds: float) -> None:
        end = time.monotonic() + seconds
        parties.wait_until(lambda: watched(time.monotonic() > end))

    with parties.running():
        parties.wait_until(parties.rounds)
        for name in rng.choices(list(parties.data), k=count):
            pause(rng.uniform(0, _LONGEST_PAUSE))
            if parties.is_over():
                break
            kills[name] += 1
            parties.kill(name)
            parties.start(name)
        parties.wait_until(lambda: watched(False))
        report = parties.finish()

    table = [[COORDINATOR, str(kills[COORDINATOR]), str(report["federation"]["rounds"]), *5 * [""]]]
    for site in report["federation"]["sites"]:
        account = parties.account(name := site["name"])
        assert account is not None
        made, limit = parties.log(name).read_text().count("trained in"), account.pop("limit")
        counts = kills[name], site["rounds"], made, account["steps"] // _STEPS, limit // _STEPS
        table.append([name, *map(str, counts), f"{privacy.epsilon(delta=1e-5, **account):.3f}", str(setbacks[name])])
    print(write_table(out / "kills", HEADER, table), f"Accuracy: {report['clean_accuracy']:.1%}", sep="\n")


if __name__ == "__main__":
    main()
