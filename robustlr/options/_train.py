"""The options of `train`, and the rules that span their groups."""

import dataclasses

from robustlr.ode import is_fixed
from robustlr.options._adversary import AdversarialOptions
from robustlr.options._data import DataOptions
from robustlr.options._fields import option
from robustlr.options._hosts import MeshOptions
from robustlr.options._low_rank import LowRankOptions
from robustlr.options._model import EARLIER_RUNS, ModelOptions, SolverOptions
from robustlr.options._optimizer import FIRST_ORDER, SECOND_ORDER, OptimizerOptions
from robustlr.options._presets import ELLE_PAPER, PRESETS
from robustlr.options._run import PRIVATE_ONLY


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    DataOptions, ModelOptions, LowRankOptions, AdversarialOptions, OptimizerOptions, SolverOptions, MeshOptions
):
    """The options of `robustlr train`, one field for each flag. None leaves the choice to the trainer.

    Examples:
        >>> from robustlr import training
        >>> training.Config(adversarial="n-fgsm", eps=0.1).eps
        (0.1,)
    """

    preset: str | None = option(
        "defaults for a small model, a robust one, RobustDLRT's code or ELLE's weights",
        choices=tuple(PRESETS),
        common=True,
    )

    def _check(self) -> None:
        super()._check()
        if self.method in ("condlr", "cayley", "projected") and self.optimizer != "sgd":
            raise ValueError(f"--method {self.method} is a form of momentum SGD. Give --optimizer sgd.")
        if not (self.adapts_ranks or self.method == "dense") and self.optimizer not in FIRST_ORDER:
            raise ValueError(f"--method {self.method} takes --optimizer adamw, muon or sgd, got {self.optimizer}.")
        if self.kernel_scale and self.sets_own_scale:
            culprit = f"--optimizer {self.optimizer}" if self.optimizer in SECOND_ORDER else f"--method {self.method}"
            raise ValueError(f"--kernel-scale has no meaning with {culprit}. Leave one out.")
        if self.warm_start is not None and self.start == "scratch":
            raise ValueError("--start scratch would discard the weights of --warm-start. Leave one of them out.")
        self._check_adversarial()
        self._check_private()

    @property
    def sets_own_scale(self) -> bool:
        """Whether the kernels are made orthonormal, or stepped by rules that are stated in their own units."""
        return self.method in ("cayley", "projected") or self.optimizer in SECOND_ORDER

    @property
    def _presets_objective(self) -> str | None:
        return PRESETS.get(self.preset or "", {}).get("adversarial")

    def _check_adversarial(self) -> None:
        self._check_objective(objective := self.adversarial or self._presets_objective)
        if self.solver and not is_fixed(self.solver) and not (self.penalty or "elle").startswith("elle"):
            raise ValueError(f"--penalty {self.penalty} takes second derivatives, which need a solver such as rk4.")
        if objective is None and self.preset == ELLE_PAPER:
            raise ValueError(f"--preset {self.preset} needs --adversarial, such as --adversarial fgsm.")
        radii = len(self.eps) if self.eps is not None else int(bool(self._presets_objective))
        if objective and radii != 1:
            raise ValueError(
                f"{f'--preset {self.preset}' if self._presets_objective else '--adversarial'} needs one radius to "
                f"train at, such as --eps 8/255; got {radii}. `robustlr evaluate` measures a finished run at others."
            )
        if self.teacher and objective == "advmixup":
            raise ValueError("--adversarial advmixup makes its own soft labels, so it cannot go with --teacher.")
        if self.loss_exponent and objective == "advmixup":
            raise ValueError("--adversarial advmixup has a loss of its own, so it cannot go with --loss-exponent.")

    def _check_private(self) -> None:
        if self.epsilon is None:
            self.refuse((*PRIVATE_ONLY, "microbatch"), "needs a privacy budget, such as --epsilon 6.")
            return
        if self.batch_adversary or "refresh_every" in SECOND_ORDER.get(self.optimizer, {}):
            culprit = "--batch-adversary" if self.batch_adversary else f"--optimizer {self.optimizer}"
            raise ValueError(f"{culprit} cannot go with --epsilon: it reads the batch beyond its private gradient.")
        if not self.clip:
            raise ValueError("--epsilon needs a --clip above 0: it bounds each example's gradient.")
        if self._presets_objective and not self.adversarial:
            raise ValueError(f"--preset {self.preset} trains adversarially, so it cannot go with --epsilon.")
        self.refuse(["adversarial"], "cannot go with --epsilon: its objectives and weights couple a batch's rows.")
        self.refuse(EARLIER_RUNS, "cannot go with --epsilon: the guarantee would not cover the earlier run.")
