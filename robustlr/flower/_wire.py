"""What the coordinator and a site say to each other. Neither trusts what it reads."""

import dataclasses
import json
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from robustlr._checks import check_choice, check_integer
from robustlr.federated import Message
from robustlr.flower._standing import Standing

HELLO, TRAIN, FAREWELL = "query.hello", "train", "query.farewell"
MOST_LATE = 3  # Answers in a row. A site with a budget then stops, as it pays for each.
OVERSIZED = 413  # The code of the error that stands for a reply which the link did not take.

# A site gives no other reason, as an error's own text could tell of its rows.
REFUSALS = {
    "invitation": "it holds the invitation to another run",
    "budget": "its budget is spent",
    "ledger": "its ledger has gone back, or its terms have changed",
    "slow": "it is too slow for --timeout, and keeps the rest of its budget",
    "wait": "--timeout is too short for the wait that hides its time, so it has spent nothing on this round",
    "error": "it could not answer, and its own log says why",
}

Arrays = dict[str, Any]


class Request(NamedTuple):
    """To train on `message` in the round of that `index`.

    Attributes:
        previous: The site's update in the exchange before.
        known: What the coordinator has last heard of the site.
        timeout: The seconds for which the coordinator waits for the answer.
    """

    index: int  # type: ignore[assignment]
    message: Message
    previous: Arrays | None
    known: Standing | None = None
    timeout: float = math.inf


class Reply(NamedTuple):
    standing: Standing | None
    update: Arrays | None = None
    refusal: str | None = None


def greet(run: str, known: Standing | None = None, late: int = 0) -> RecordDict:
    """`known` is as in `Request`, and `late` counts the site's last answers that all came too late."""
    return _packed({"run": run, "known": known and dataclasses.asdict(known), "late": late})


def read_greeting(content: RecordDict) -> tuple[Standing | None, int]:
    words = _words(content)
    return _standing(words["known"]), int(words["late"])


def ask(run: str, request: Request) -> RecordDict:
    index, message, previous, known, timeout = request
    words = {"run": run, "index": index, "round": int(message.round), "phase": message.phase}
    words |= {"known": known and dataclasses.asdict(known), "timeout": timeout}
    return _packed(words, message=message.arrays, previous=previous)


def run_of(content: RecordDict) -> Any:
    return _words(content)["run"]


def read_request(content: RecordDict) -> Request:
    words = _words(content)
    for name in ("index", "round", "phase"):
        check_integer(name, words[name], low=0, most=2**31 - 1)
    if (arrays := _arrays(content, "message")) is None:
        raise ValueError("The request has no model.")
    message = Message(arrays, jax.numpy.int32(words["round"]), words["phase"])
    previous, known = _arrays(content, "previous"), _standing(words["known"])
    return Request(words["index"], message, previous, known, float(words["timeout"]))


def identity(content: RecordDict) -> tuple[Any, ...]:
    """The same for two requests that ask for the same training."""
    words = _words(content)
    return words["index"], words["round"], words["phase"], content["arrays"].object_id


def answer(reply: Reply) -> RecordDict:
    standing = reply.standing and dataclasses.asdict(reply.standing)
    return _packed({"standing": standing, "refusal": reply.refusal}, update=reply.update)


def read_reply(content: RecordDict) -> Reply:
    words = _words(content)
    if words["refusal"] is not None:
        check_choice("refusal", words["refusal"], REFUSALS)
    return Reply(_standing(words["standing"]), _arrays(content, "update"), words["refusal"])


def size_of(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


def _packed(words: dict[str, Any], **groups: Arrays | None) -> RecordDict:
    """A group of arrays goes as one, since Flower makes two HTTP requests for each."""
    content = RecordDict({"robustlr": ConfigRecord({"json": json.dumps(words)})})
    arrays = {}
    for name, group in groups.items():
        if group is not None:
            data = safetensors.numpy.save({path: np.asarray(x, order="C") for path, x in group.items()})
            arrays[name] = Array("uint8", (len(data),), "safetensors", data)
    if arrays:
        content["arrays"] = ArrayRecord(arrays)
    return content


def _words(content: RecordDict) -> Any:
    return json.loads(str(content.config_records["robustlr"]["json"]))


def _standing(content: Any) -> Standing | None:
    return None if content is None else Standing.parse(content)


def _arrays(content: RecordDict, name: str) -> Arrays | None:
    array = content.array_records.get("arrays", ArrayRecord()).get(name)
    return None if array is None else safetensors.numpy.load(array.data)
