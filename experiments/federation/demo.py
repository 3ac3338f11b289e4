"""Trains on the digits with a coordinator and three private sites, each a process of its own on this machine.

python -m experiments.federation.demo --out runs/federation
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.federation.parties import Parties, write_digits


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default="runs/federation")
    out = parser.parse_args(argv).out
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that the others are stopped too.
    folder = out.with_name(f"{out.name}-sites")
    parties = Parties(out, folder, write_digits(folder), ["--rounds", "10"], output=sys.stdout)
    with parties.running():
        parties.finish()
    print(f"The sites' files, ledgers and logs are in {folder}. To train again, remove it and {out}.")


if __name__ == "__main__":
    main()
