"""Reads a site's rows in the form that the coordinator's public rows have set."""

import dataclasses

import numpy as np

from robustlr.data import Columns, Pool, array_pool, discreetly, exists, places_by_name, plain_label, some, text_pool
from robustlr.options import SiteConfig
from robustlr.simulation import Facts, is_text, row_digests


def read_site_rows(config: SiteConfig, facts: Facts, place: int) -> Pool:
    """They are in the order in which a simulation has those of its client at that `place`."""
    if not exists(config.data):
        raise ValueError(f"--data must be a file or a folder; {config.data!r} does not exist.")
    pool = _texts(config, facts) if is_text(facts) else _arrays(config, facts)
    if not len(pool := pool.take(pool.columns["part"] == "train")):
        raise ValueError(f"--data {config.data!r} has no training rows. Name their file train, such as train.csv.")
    own = {"site": np.full(len(pool), place)}
    own |= {"label": _labels(pool.columns["label"], facts["classes"])} if facts["classes"] else {}
    pool = dataclasses.replace(pool, columns=pool.columns | own)
    return pool.take(np.argsort(np.array(row_digests(pool)), kind="stable"))


def _texts(config: SiteConfig, facts: Facts) -> Pool:
    names = facts["columns"]
    texts = tuple(names[role] for role in ("text", "pair") if role in names)
    if len(config.text or texts) != len(texts):
        raise ValueError(f"--text needs a column for each of the coordinator's, which are {' and '.join(texts)}.")
    label = config.label or names.get("label")
    wanted = Columns(facts["task"], config.text or texts, label, encoding=config.encoding, person=config.person_column)
    # With a mask, a reader guesses no encoding, which would let one row change how the others read.
    masked = (lambda told, _: np.ones(len(told), bool)) if config.epsilon else None
    with discreetly(masked):
        return text_pool([config.data], wanted, masked, facts["classes"])


def _arrays(config: SiteConfig, facts: Facts) -> Pool:
    config.refuse(["text"], "is for text, and this run is on pictures or features.")
    reading = {"label": config.label, "encoding": config.encoding, "person": config.person_column}
    pool = array_pool([config.data], None, facts["classes"], facts["preprocessing"], **reading)
    if (pool.preprocessing or {}).get("kind") == "table":  # Its own rows would decide its columns and their marks.
        raise ValueError(f"--data {config.data!r} is a table of features. Save them as an .npz file with x and y.")
    x = pool.columns["x"]
    ours, theirs = (list(x.shape[1:]), x.dtype.name), (facts["input_shape"], facts["dtype"])
    if facts["bounds"] is None and ours[0] == theirs[0]:
        return dataclasses.replace(pool, columns=pool.columns | {"x": x.astype(np.float32)})
    if ours != theirs or pool.bounds is None:
        scale = (
            "" if facts["bounds"] is None else {"uint8": ", with whole pixels up to 255"}.get(theirs[1], ", in [0, 1]")
        )
        raise ValueError(
            f"The coordinator's inputs have the shape {tuple(theirs[0])}{scale}. Those of {config.data!r} have "
            f"{x.shape[1:]}, from {x.min():g} to {x.max():g}. Nothing is spent. Bring them to that form."
        )
    return pool


def _labels(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    if len(set(map(plain_label, classes))) < len(classes):
        raise ValueError("Two of the coordinator's classes are spellings of one. Ask for public rows that agree.")
    own, index = np.unique(labels.astype(str), return_inverse=True)
    places = places_by_name(classes, own.tolist())
    if unknown := [repr(label) for label, place in zip(own.tolist(), places, strict=True) if place is None]:
        raise ValueError(
            f"The coordinator's classes are {some(list(map(repr, classes)), 8)}, and --data also has {some(unknown)}. "
            "Nothing is spent. Spell the labels alike, remove those rows, or ask for a public row with each."
        )
    return np.array(classes, object)[np.array(places)[index]]
