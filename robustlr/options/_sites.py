"""The options of a real federation: the coordinator's, and a site's."""

import dataclasses
import re
import urllib.parse

from robustlr.options._data import EncodingOptions, LabelOptions, TextColumnOptions
from robustlr.options._federate import JointOptions
from robustlr.options._fields import Options, option
from robustlr.options._run import PrivacyOptions
from robustlr.privacy import ACCOUNTANTS

_MOST_SITES = 1000
_SITE_NAME = re.compile(r"\w[\w.-]{0,63}")
_SIMULATED = "client_column", "public_labels", "concentration", "shares", "partition_by"
NOT_FOR_COORDINATE = ("clients", *_SIMULATED, *PrivacyOptions.names())


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoordinateConfig(JointOptions):
    """The options of `robustlr coordinate`: those of `federate`, but for the sites' own data and budgets.

    Examples:
        >>> from robustlr import flower
        >>> flower.CoordinateConfig(sites=["north", "south"], data="public.csv").sites
        ('north', 'south')
    """

    sites: tuple[str, ...] = option("a name for each site", common=True)
    data: tuple[str, ...] = option(
        "public rows, which give the task and the classes, and measure the model", common=True
    )
    per_round: int = option("the sites in each round (default: all)")

    def _check(self) -> None:
        if not self.sites or not self.data:
            raise ValueError("Name the sites with --sites, and a file or folder of public rows with --data.")
        if len(self.sites) > _MOST_SITES or len(self.data) > 1:
            raise ValueError(f"Give one --data, and at most {_MOST_SITES:,} --sites.")
        if odd := [name for name in self.sites if not _SITE_NAME.fullmatch(name)]:
            raise ValueError(f"--sites are file names of up to 64 letters, digits, . _ and -; got {odd[0]!r:.80}.")
        if len({name.casefold() for name in self.sites}) < len(self.sites):
            raise ValueError("--sites has one name twice.")
        self.refuse(PrivacyOptions.names(), "is each site's own choice. Give it to `robustlr site`.")
        self.refuse(_SIMULATED, "is for the simulated clients of `robustlr federate`.")
        if self.clients not in (None, len(self.sites)):
            raise ValueError("--clients is the number of --sites. Leave it out.")
        super()._check()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinkOptions(Options):
    """The link to the sites."""

    address: str = option("the HOST:PORT at which the sites reach this machine", "127.0.0.1:9092", common=True)
    listen: str | None = option("the HOST:PORT to listen on, behind a router or a tunnel (default: the address)")
    invitations: str | None = option("the folder for the invitations and keys (default: RUN-invitations)")
    timeout: float = option("the seconds that a site may take to answer", 600.0, positive=True)
    wait: float = option("the seconds to wait for the other sites, once one has joined", 3600.0)

    def _check(self) -> None:
        host_and_port(self.listen or self.address, "--listen" if self.listen else "--address")
        if host_and_port(self.address, "--address")[0] in ("0.0.0.0", "::"):
            raise ValueError("--address is the name by which sites reach you. Give every interface as --listen.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteConfig(LabelOptions, TextColumnOptions, EncodingOptions):
    """The options of `robustlr site`, one field for each flag.

    Examples:
        >>> from robustlr import flower
        >>> flower.SiteConfig(invitation="north.invitation", data="north.csv", epsilon=6).epsilon
        6.0
    """

    invitation: str = option("the file that the coordinator sent you")
    data: str = option("your rows, which never leave this machine", common=True)
    epsilon: float | None = option("the privacy budget that this run may spend", positive=True, common=True)
    delta: float | None = option(
        "the guarantee's delta (default: 1e-5, or less to stay below 1 / rows)", low=1e-12, below=1, common=True
    )
    no_privacy: bool | None = option("train without noise, and with no guarantee", switch=True, common=True)
    person_column: str | None = option("the column that names each row's person, who is then protected", common=True)
    total_epsilon: float | None = option("the budget of all runs in the ledger (default: --epsilon)", positive=True)
    ledger: str | None = option("the folder that records what these rows have spent (default: one for your account)")
    accountant: str = option("how epsilon is bounded", "pld", choices=ACCOUNTANTS)
    wait: float = option("the seconds to go on trying, when the coordinator cannot be reached", 3600.0)
    model: str | None = option("your own copy of the model, or a folder or function that you allow")
    microbatch: int | None = option("how many examples' own gradients are held at once; lower it to save memory")

    def _check(self) -> None:
        if not self.invitation or not self.data:
            raise ValueError("Give the coordinator's invitation, and your rows as --data.")
        if (self.epsilon is None) != bool(self.no_privacy):
            raise ValueError("Give either a privacy budget, such as --epsilon 6, or --no-privacy.")
        if self.no_privacy:
            self.refuse(
                ("delta", "total_epsilon", "ledger", "accountant", "person_column"), "has no meaning with --no-privacy."
            )


def host_and_port(address: str, name: str = "address") -> tuple[str, int]:
    try:
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and parts.username is None:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise ValueError(f"{name} must be HOST:PORT, such as hub.example.org:9092; got {address!r}.")
