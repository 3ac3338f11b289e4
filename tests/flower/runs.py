"""A run whose site is called directly, with no link."""

import dataclasses
import json

from robustlr.flower import _wire
from robustlr.flower._invitation import Invitation
from robustlr.flower._plan import make_plan
from robustlr.flower._site import Site
from tests.flower import parties


@dataclasses.dataclass
class Run:
    root: object
    options: dict
    plan: object
    ledger: object = None

    def config(self, **changes):
        return parties.site_config(self.root, "south", self.options, **{"epsilon": 2, "ledger": self.ledger} | changes)

    def site(self, terms=None, **changes):
        config = self.config(**changes)
        invitation = Invitation.read(config.invitation)
        edited = invitation.terms | {"config": invitation.terms["config"] | (terms or {})}
        return Site(config, dataclasses.replace(invitation, terms=edited), print)

    def request(self, site, index=0, known=None):
        return _wire.ask(site.run, _wire.Request(index, self.plan.first, None, known))

    def stored(self):
        return [run["ledger"] for run in json.loads((self.ledger / "ledger.json").read_text())["runs"].values()]


def invited(root, options):
    plan = make_plan(parties.coordinator_config(root, options))
    (root / "run-invitations").mkdir()
    plan.invite(root / "run-invitations", {})
    return Run(root, options, plan)
