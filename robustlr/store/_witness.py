"""Tells whether a private run's training rows are still those that it began with.

A digest of them would confirm a guess at any one row, so the run folder, which may be shared, holds none. A keyed one
stays in the user's own state folder.
"""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from robustlr.runtime import hosts, in_bucket
from robustlr.store._folder import FORMAT_VERSION, RunFolder


def witness(folder: RunFolder, row_digests: Iterable[bytes], say: Callable[[str], None], *, new: bool) -> None:
    """Records the rows of a `new` run, and refuses other rows for one that exists. Their order does not count."""
    rows = hashlib.sha256(b"".join(sorted(row_digests))).digest()
    hosts.on_first(lambda: (_record if new else _check)(folder, rows, say))


def _record(folder: RunFolder, rows: bytes, say: Callable[[str], None]) -> None:
    path, key = _place(folder), secrets.token_bytes(32)
    record = {"format_version": FORMAT_VERSION, "key": key.hex(), "digest": hmac.digest(key, rows, "sha256").hex()}
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(record), encoding="utf-8")
        path.with_suffix(".partial").replace(path)
    except OSError as error:
        say(f"Cannot write {str(path.parent)!r} ({error.strerror}), so a repeat will not notice changed rows.")


def _check(folder: RunFolder, rows: bytes, say: Callable[[str], None]) -> None:
    own = _place(folder)
    records = [own] if os.path.isfile(own) else list(own.parent.glob("*.json"))  # The folder may have moved.
    if not records:
        say("This account has no record of the run's private rows, so only their number is checked.")
    elif not any(_matches(record, rows) for record in records):
        raise ValueError(
            f"{str(folder.path)!r} was trained on other private rows than --data holds now. Put those back to resume "
            "it, or choose another --out, which spends another budget on the rows that the two share."
        )


def _matches(path: Path, rows: bytes) -> bool:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        return hmac.digest(bytes.fromhex(record["key"]), rows, "sha256").hex() == record["digest"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{str(path)!r}, the record of a private run's rows, is damaged. Remove it.") from None


def _place(folder: RunFolder) -> Path:
    """A folder for each run.json, with a file for each place where such a run began."""
    location = folder.path if in_bucket(folder.path) else folder.path.resolve()
    run = hashlib.sha256((folder.path / "run.json").read_bytes()).hexdigest()
    where = hashlib.sha256(os.fsencode(str(location))).hexdigest()
    return platformdirs.user_state_path("robustlr") / "private-rows" / run / f"{where}.json"
