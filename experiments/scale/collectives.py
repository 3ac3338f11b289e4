"""Counts the bytes that a compiled program's collectives deliver to each device."""

import math
import re

_COLLECTIVE = r"(?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-done)?"
_UNKNOWN_ROUNDS = 3  # The only such loop is Cholesky QR's, which takes two to four.


def bytes_delivered(program: str) -> int:
    """The sizes of their results, over all rounds of the loops. A conditional counts as its costliest branch."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{\n((?:  .*\n)*)", program, re.MULTILINE))

    def of_line(line: str) -> int:
        if found := re.search(rf"= (.*?) {_COLLECTIVE}\(", line):
            arrays = re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", found[1])
            return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", size))) for _, bits, size in arrays)
        if found := re.search(r"\bbody=%?([\w.-]+)", line):
            rounds = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            return (int(rounds[1]) if rounds else _UNKNOWN_ROUNDS) * of_body(found[1])
        called = re.findall(r"(?:calls|to_apply|_computations?)=(\{[^}]*\}|\S+)", line)
        return max(map(of_body, re.findall(r"[\w.-]+", " ".join(called))), default=0)

    def of_body(name: str) -> int:
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body(re.findall(r"^ENTRY %?([\w.-]+)", program, re.MULTILINE)[0])
