"""The options of the optimizer and of its schedule."""

import dataclasses
from typing import Any

from robustlr.optim import GDA_DEFAULTS, Game
from robustlr.options._fields import Options, flag, option

FIRST_ORDER = "adamw", "muon", "sgd"

_GAME = dataclasses.asdict(Game()) | {"learning_rate": 0.03, "weight_decay": None, "refresh_every": 100}
# Each optimizer's own options, with their defaults. None is for one that it does not take.
SECOND_ORDER: dict[str, dict[str, Any]] = {
    "snopt": {
        "learning_rate": 0.03,
        "weight_decay": 0.0,
        "damping": 0.05,
        "coupled_decay": False,
        "refresh_every": 100,
    },
    "gtsono": _GAME,
    "c-gtsono": _GAME,
    "gda": GDA_DEFAULTS | {"learning_rate": 0.1, "weight_decay": None},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SecondOrderOptions(Options):
    """Second-order and min-max optimizers."""

    damping: float = option("what snopt adds to the curvature (default: 0.05)", positive=True)
    coupled_decay: bool = option("precondition snopt's weight decay too, as the game does")
    refresh_every: int = option("the steps between refreshes of the curvature (default: 100)")
    r_u: float = option("the game's regularisation of the weights (default: 0.001; gda: 0.0009)")
    r_v: float = option("that of the adversary (default: 0.01; gda: 1)")
    eps_u: float = option("gtsono's damping of the weights (default: 0.044)")
    eps_v: float = option("that of the adversary (default: 0.44)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions(SecondOrderOptions):
    """Optimizer."""

    epochs: int = option("passes over the training data (default: 20; for text 3)", 20, common=True)
    batch_size: int = option(
        "examples per step, over all devices (default: 32; 64 from 10,000 examples that are no text; 8 for a language "
        "model; more with --epsilon)"
    )
    optimizer: str = option(
        "muon and sgd have momentum 0.9; the rest are second-order or min-max; --preset robust may choose muon",
        "adamw",
        choices=(*FIRST_ORDER, *SECOND_ORDER),
    )
    learning_rate: float = option(
        "the peak rate (default: 0.003, or 0.001 to fine-tune for long or by simultaneous; muon: ten times that; "
        "sgd: 0.05; gda: 0.1; the others: 0.03; for text, 0.0001 if dense and else 0.0003)",
        positive=True,
    )
    kernel_scale: float = option(
        "train each kernel as if it began at this multiple of He's norm, so that a larger one moves it less; 0 for "
        "the norm that it has (default: 3 to fine-tune factors, and 4 dense kernels; 1 for text; 0 from scratch, and "
        "for a model of your own without --start)"
    )
    schedule: str = option("the rate after the warm-up", "cosine", choices=("cosine", "constant", "cyclic", "steps"))
    warmup: float = option("the first share of steps, with a rising rate", usual=0.05, below=1)
    weight_decay: float = option(
        "the decay of kernels and cores (default: 0.01, or up to 0.5 to fine-tune by dlrt on pictures without an "
        "attack; sgd: 0.0005; snopt: 0)"
    )
    clip: float = option("the largest norm of the gradient or, with --epsilon, of each example's; 0 for none", 1.0)
    batch_adversary: float | None = option(
        "take each gradient this far up the batch's own gradient, at twice the cost", positive=True
    )

    def _check(self) -> None:
        super()._check()
        own = SECOND_ORDER.get(self.optimizer, {})
        for name in SecondOrderOptions.names():
            if self.is_given(name) and name not in own:
                takers = ", ".join(optimizer for optimizer, options in SECOND_ORDER.items() if name in options)
                raise ValueError(f"{flag(name)} is for {takers}; got --optimizer {self.optimizer}.")
        if self.weight_decay is not None and "r_u" in own:
            raise ValueError(f"--optimizer {self.optimizer} decays the weights by --r-u and --r-v, not --weight-decay.")
