"""Times a round of FedSVD over three real sites beside the simulator's, and counts its bytes.

    python -m experiments.federation.rounds --data SST-2/ --out runs/rounds

Both run by their commands and take turns, round by round, while the other's processes are suspended. Run it while
nothing else runs. --out must be new.
"""

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from experiments.federation.parties import COORDINATOR, SITES, Parties, free_address, stored_rounds
from experiments.federation.relay import relayed
from experiments.harness.arguments import parsed, script_parser
from experiments.harness.runs import metrics
from experiments.harness.tables import median_and_range, write_table
from robustlr.data import Columns, text_pool

SCALES = {"smoke": (2, 1, 4), "cpu": (7, 5, 128), "paper": (20, 5, 128)}  # Timed rounds, local steps and the batch.
_LULL = 0.1  # The link counts as busy through a shorter silence, in seconds.


def write_sites(source: str, folder: Path) -> dict[str, Path]:
    """Each site's folder, with a third of the training rows. The first one's has the dev rows too."""
    columns = text_pool([source], Columns()).columns
    train, held = np.flatnonzero(columns["part"] == "train"), np.flatnonzero(columns["part"] != "train")
    files = {f"{name}/train": train[place :: len(SITES)] for place, name in enumerate(SITES)} | {"north/dev": held}
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": columns["text"][row], "label": columns["label"][row]}) + "\n" for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    return {name: folder / name for name in SITES} | {COORDINATOR: folder / "north"}


@contextlib.contextmanager
def started(command: Sequence[object]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, "-m", "robustlr", *map(str, command)]) as process:
        try:
            yield process
        finally:
            process.kill()


def turn(processes: Iterable[subprocess.Popen[bytes]], done: Callable[[], object]) -> float:
    """Lets the processes go on until `done`, and gives the seconds."""
    began = time.monotonic()
    for process in processes:
        process.send_signal(signal.SIGCONT)
    while not done():
        if any(process.poll() is not None for process in processes):
            raise RuntimeError("A process has ended early.")
        time.sleep(0.02)
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    return time.monotonic() - began


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/rounds")
    parser.add_argument("--data", required=True, help="SST-2, or other texts with a dev part")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--no-privacy", action="store_true", help="train without noise, and not at epsilon 6")
    with parsed(parser, argv) as arguments:
        if (out := arguments.out).exists():
            raise ValueError(f"--out must be new, and {out} exists")
        data = write_sites(arguments.data, out)
    (count, steps, batch), inner, simulated = SCALES[arguments.scale], free_address(), out / "simulated"
    flags = f"--rounds 60 --measure-every 60 --per-round 3 --local-steps {steps} --batch-size {batch}".split()
    flags += ["--model", arguments.model]
    budget = ["--no-privacy"] if arguments.no_privacy else ["--epsilon", "6"]
    parties = Parties(out / "real", out, data, [*flags, "--listen", inner], [*budget, *flags[-2:]])
    federate = ["federate", "--data", *(data[name] for name in SITES), *budget, "--out", simulated, *flags]

    with started(federate) as simulator, relayed(parties.address, inner) as passed:
        first = turn([simulator], lambda: stored_rounds(simulated))
        began = time.monotonic()
        with parties.running():
            real = parties.processes.values()
            turn(real, lambda: parties.log(COORDINATOR).read_text().count("has joined") == len(SITES))
            joined = time.monotonic() - began
            real_first = joined + turn(real, parties.rounds)

            def both(number: int) -> tuple[float, ...]:
                ours, mark = turn([simulator], lambda: stored_rounds(simulated) >= number), len(passed)
                theirs = turn(real, lambda: parties.rounds() >= number)
                times, sizes = np.transpose(passed[mark:])
                return ours, theirs, np.sum(np.diff(times), where=np.diff(times) < _LULL), sizes.sum()

            alone, together, busy, sent = np.transpose([both(number) for number in range(2, count + 2)])
    needed = metrics(simulated)[1]["bytes_down"] + metrics(simulated)[1]["bytes_up"]
    rows = [
        ["A round in the simulator, s", median_and_range(alone.tolist(), 2)],
        ["A round with real sites, s", median_and_range(together.tolist(), 2)],
        ["Their ratio", median_and_range((together / alone).tolist(), 2)],
        ["The link is busy in a round, s", median_and_range(busy.tolist(), 2)],
        ["From the start until all sites have joined, s", f"{joined:.0f}"],
        ["To the end of the first round, real sites, s", f"{real_first:.0f}"],
        ["To the end of the first round, simulator, s", f"{first:.0f}"],
        ["The arrays of a round, kB", f"{needed / 1e3:.0f}"],
        ["All bytes on the wire, over those", f"{sent.mean() / needed:.3f}"],
    ]
    if not arguments.no_privacy:
        longest = np.max([parties.waits(name)[1 : count + 1] for name in SITES], 0).tolist()
        rows.append(["The longest wait of a round's answers, s", median_and_range(longest, 2)])
    stem = out / ("rounds_without_privacy" if arguments.no_privacy else "rounds")
    print(write_table(stem, ["Measure", f"Over {count} rounds"], rows))


if __name__ == "__main__":
    main()
