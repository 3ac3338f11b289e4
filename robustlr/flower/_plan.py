"""Turns the coordinator's options into a run that is ready to start, and into the sites' invitations."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr._tree import named_leaves
from robustlr.flower._invitation import Connection, Invitation, file_digests, run_name, sketch_of
from robustlr.models import READER_VERSION
from robustlr.options import CoordinateConfig
from robustlr.simulation import Facts, JointPlan, facts_of, make_learner, make_setup, public_rows, resolved
from robustlr.store import decisive


@dataclasses.dataclass(frozen=True)
class Plan(JointPlan):
    """The ledgers are the sites' own. The `name` tells them one run from another that has the same options.

    `public` says in words which rows are taken as public.
    """

    config: CoordinateConfig
    facts: Facts
    name: str
    public: str
    ledger: None = None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"name": self.name}

    @functools.cached_property
    def terms(self) -> dict[str, Any]:
        terms = {
            "name": self.name,
            "config": decisive(vars(self.config)),
            "facts": self.facts,
            "data_sha256": self.digest,
        }
        terms |= {"reading": self.learner.description["reading"], "files": file_digests(self.learner)}
        return json.loads(json.dumps(terms))

    @functools.cached_property
    def run(self) -> str:
        return run_name(self.terms)

    def invite(self, folder: Path, connections: dict[str, Connection]) -> list[Path]:
        known = set(map(id, jax.tree.leaves(self.learner.params)))
        start = {path: np.asarray(x, order="C") for path, x in named_leaves(self.params).items() if id(x) not in known}
        shared = self.terms, sketch_of(self.learner), start
        return [Invitation(name, *shared, connections.get(name)).write(folder) for name in self.config.sites]


def make_plan(given: CoordinateConfig, stored: dict[str, Any] | None = None, *, name: str = "") -> Plan:
    """`stored` is the run.json of a run that has begun, which keeps its name."""
    rows, count = public_rows(given, stored), len(given.sites)
    facts = facts_of(rows.validation, rows.classes)
    config = resolved(given.filled({"per_round": count}), stored, rows.test, facts, clients=count)
    learner = make_learner(config, facts, stored["reading"] if stored else READER_VERSION)
    setup = make_setup(config, facts, learner, rows.held_out)
    name = stored["name"] if stored else name
    held, files = sum(map(len, rows.held_out.values())), dict.fromkeys(rows.test.held_files or config.data)
    public, digest = f"the {held:,} rows of {', '.join(files)}", rows.digest(None, private=True)
    return Plan(**vars(setup), facts=facts, name=name, public=public, digest=digest, product=learner.product)
