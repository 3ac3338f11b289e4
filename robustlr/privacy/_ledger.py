"""What each holder of data may spend, and has spent."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from robustlr._checks import check_integer
from robustlr.privacy import _accounting


@dataclasses.dataclass(frozen=True)
class Account:
    """One client's terms. Every step that is charged to it must use this rate and this noise.

    Attributes:
        sample_rate: For `gradient`. It is exact in float32.
        noise_multiplier: Likewise.
        limit: The steps that its budget pays for.
        steps: Those charged so far.
    """

    sample_rate: float
    noise_multiplier: float
    limit: int
    steps: int = 0


@dataclasses.dataclass(frozen=True)
class Ledger:
    """An account for each client, which refuses any step beyond the budget. Not under `jit`.

    Charge a step before anyone sees its result, and store the ledger apart from the checkpoints, so that going back
    to one never gives budget back. Sampling clients saves nothing, as the server knows who took part.

    Attributes:
        epsilon: The budget of each row or person, provided that only one client holds them.
        delta: The guarantee's other parameter.
        accountant: As in `privacy.epsilon`.
        accounts: By client.

    Examples:
        >>> ledger = robustlr.privacy.Ledger.plan(epsilon=1.0, delta=1e-5, sample_rates=[1.0, 1.0], limits=[1, 1])
        >>> [round(spent, 1) for spent in ledger.charge([0], steps=1).spent()]
        [1.0, 0.0]
    """

    epsilon: float
    delta: float
    accountant: str
    accounts: tuple[Account, ...]

    @classmethod
    def plan(
        cls,
        *,
        epsilon: float,
        delta: float,
        sample_rates: Sequence[float],
        limits: Sequence[int],
        accountant: str = "pld",
    ) -> Self:
        """An empty ledger, with the noise at which each client's limit of steps spends `epsilon`."""
        if len(sample_rates) != len(limits) or not len(limits):
            raise ValueError(
                f"sample_rates and limits need one entry for each client, got {len(sample_rates)} and {len(limits)}."
            )

        def account(rate: float, limit: int) -> Account:
            rate = float(np.float32(rate))
            sigma = _accounting.noise_multiplier(
                epsilon=epsilon, delta=delta, sample_rate=rate, steps=limit, accountant=accountant
            )
            return Account(rate, float(np.nextafter(np.float32(sigma), np.float32(np.inf))), int(limit))

        return cls(epsilon, delta, accountant, tuple(map(account, sample_rates, limits)))

    def charge(self, clients: Iterable[int], steps: int) -> Self:
        """The ledger after each of these clients has taken `steps` more.

        Raises:
            ValueError: If that is beyond a client's limit.
        """
        check_integer("steps", steps, low=0)
        accounts = list(self.accounts)
        for client in clients:
            if not 0 <= client < len(accounts):
                raise ValueError(f"clients must be from 0 to {len(accounts) - 1}, got {client}.")
            account = accounts[client] = dataclasses.replace(
                accounts[client], steps=accounts[client].steps + int(steps)
            )
            if account.steps > account.limit:
                raise ValueError(
                    f"Client {client} would take {account.steps:,} steps, but epsilon {self.epsilon:g} pays for "
                    f"{account.limit:,}. Leave it out from here on."
                )
        return dataclasses.replace(self, accounts=tuple(accounts))

    def spent(self) -> list[float]:
        """Each client's epsilon so far. The largest is the run's."""
        return [
            _accounting.epsilon(
                noise_multiplier=account.noise_multiplier,
                delta=self.delta,
                sample_rate=account.sample_rate,
                steps=account.steps,
                accountant=self.accountant,
            )
            for account in self.accounts
        ]
