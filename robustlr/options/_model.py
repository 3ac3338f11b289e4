"""The options that choose a model, and the earlier runs that it starts or learns from."""

import dataclasses
from typing import Any

from robustlr.ode import SOLVERS
from robustlr.options._fields import MOST_INNER_STEPS, Options, option

EARLIER_RUNS = "warm_start", "teacher"  # The options that name a finished run.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolverOptions(Options):
    """Neural ODEs."""

    solver: str | None = option("the solver (default: rk4)", choices=SOLVERS)
    solver_steps: int | None = option("the steps of euler, midpoint or rk4 (default: 2)", most=MOST_INNER_STEPS)
    solver_tolerance: float | None = option("the tolerance of the other solvers (default: 0.001)", positive=True)
    solver_max_steps: int | None = option("the most steps that those may try (default: 64)", most=MOST_INNER_STEPS)

    def solver_arguments(self) -> dict[str, Any]:
        """The arguments of `ODEBlock` that are given."""
        return {
            name.removeprefix("solver_"): getattr(self, name) for name in filter(self.is_given, SolverOptions.names())
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Model."""

    model: str = option(
        "mlp, cnn, smooth-cnn, convnet, vgg11, vgg16, vgg11-large, vgg16-large, resnet18, resnet50, preact-resnet18, "
        "ode-mlp, ode-cnn, a WideResNet such as wrn-28-10, vit-b16, a Hugging Face id, a folder, or "
        "package.module:function (default: a pretrained ResNet-18 for a folder of photos of 64 pixels and up; for "
        "other images of 16 and up cnn, or smooth-cnn under --preset robust; for text as in federate; else mlp)",
        common=True,
    )
    width: float | None = option(
        "a multiplier on the channels of mlp, the CNNs, preact-resnet18, ODEs or WideResNets (default: 1)",
        positive=True,
    )
    precision: str = option("the type of products and convolutions", "float32", choices=("float32", "bfloat16"))
    warm_start: str | None = option("a finished run, whose model this one starts from")
    freeze: tuple[str, ...] | None = option(
        "parameters to leave as they are, by regular expressions to find in their paths"
    )
    train_only: tuple[str, ...] | None = option("freeze all parameters but these, such as head")
    teacher: str | None = option("a finished run, whose answers this one learns from as well")
    teacher_share: float = option("their share of the loss", usual=0.5, positive=True)
    temperature: float = option("what divides both models' logits there", usual=2.0, positive=True)

    def _check(self) -> None:
        super()._check()
        if self.freeze and self.train_only:
            raise ValueError("Give --freeze or --train-only, not both: each decides what is trained.")
        self.refuse(self.unused_by_model(), "needs --teacher, a finished run to learn from.")
        if (self.teacher_share or 0) > 1:
            raise ValueError(f"--teacher-share must be at most 1, got {self.teacher_share}.")

    def unused_by_model(self) -> list[str]:
        return ["teacher_share", "temperature"] if self.teacher is None else []


MODEL_OPTIONS = "model", "width", *SolverOptions.names()  # Those that build a finished model again.
