"""The options of the attacks, both those that a run trains against and those that measure it."""

import dataclasses

from robustlr.attacks import NORMS
from robustlr.objectives import DEFAULT_SHARE, PENALTIES
from robustlr.objectives import METHODS as OBJECTIVES
from robustlr.options._fields import MOST_INNER_STEPS, Options, option

IMAGENET_PENALTY = "elle-a-imagenet"
ATTACK_STEPS = {"pgd": 10, "trades": 10, "free": 8}
TERM_WEIGHTS = {"trades": 6.0, "fast-trades": 6.0, "gat": 10.0, "nuat": 4.5}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThreatOptions(Options):
    """Attacks."""

    eps: tuple[float, ...] = option(
        "the attacks' radii in the units of the data, such as 8/255 (default: four); --adversarial takes one",
        radii=True,
        common=True,
    )
    norm: str = option("the norm of the attacks", "linf", choices=NORMS)
    attack_examples: int = option("how many test examples to attack; 0 for none", 256, low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PenaltyOptions(Options):
    """Penalties in adversarial training."""

    penalty: str | None = option(
        "a penalty against catastrophic overfitting; with -a, its weight adapts", choices=(*PENALTIES, IMAGENET_PENALTY)
    )
    penalty_share: float | None = option(f"the weighted penalty over the loss (default: {DEFAULT_SHARE})")
    penalty_weight: float | None = option("in place of a share, the weight itself; with -a, its peak")
    penalty_warmup: float = option(
        "the first share of steps, with a rising weight (default: 0.5; for --penalty-weight, 0)", below=1
    )
    penalty_stride: int | None = option("measure the penalty on every n-th example of a batch (default: all)")

    def _check(self) -> None:
        super()._check()
        if self.penalty is None:
            self.refuse(PenaltyOptions.names(), "needs --penalty, such as --penalty elle-a.")
        if self.penalty_share is not None and self.penalty_weight is not None:
            raise ValueError("Give --penalty-share or --penalty-weight, not both: each decides the penalty's weight.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialOptions(PenaltyOptions, ThreatOptions):
    """Adversarial training."""

    adversarial: str | None = option(
        "train against this attack, at the radius --eps", choices=tuple(OBJECTIVES), common=True
    )
    adversarial_steps: int = option(
        "the steps of pgd and trades (default: 10), or free's replays (8)", most=MOST_INNER_STEPS
    )
    adversarial_weight: float | None = option("the second term's weight in trades (6), gat (10) and nuat (4.5)")
    adversarial_mode: str = option(
        "the model's mode under the training attack (default: inference for trades, gat, nuat and half-batch)",
        choices=("training", "inference"),
    )
    eps_warmup: float = option("the first share of steps, with a rising radius", usual=0.25, below=1)
    loss_exponent: float | None = option(
        "q, for the loss (1 - p^q) / q, which gives up on lost examples (default: 0, the cross-entropy)"
    )
    monitor_examples: int = option(
        "how many validation examples to attack after each epoch; 0 for none", usual=512, low=0
    )
    keep: str = option("the epoch that becomes the model (default: best, by validation APGD)", choices=("best", "last"))

    def _check(self) -> None:
        super()._check()
        if (self.loss_exponent or 0) > 1:
            raise ValueError(f"--loss-exponent must be at most 1, got {self.loss_exponent}.")
        if self.adversarial == "half-batch" and self.norm != "linf":
            raise ValueError(f"--adversarial half-batch needs --norm linf, got {self.norm}.")

    def _check_objective(self, objective: str | None) -> None:
        """`objective` is that of `--adversarial`, or else of the preset."""
        if objective is None:
            self.refuse(ADVERSARIAL_ONLY, "needs --adversarial, such as --adversarial n-fgsm.")
        for name, takers in (("adversarial_steps", ATTACK_STEPS), ("adversarial_weight", TERM_WEIGHTS)):
            if objective not in takers:
                self.refuse([name], f"is for {', '.join(takers)}; got --adversarial {objective}.")


ADVERSARIAL_ONLY = [name for name in AdversarialOptions.names() if name not in ThreatOptions.names()]
