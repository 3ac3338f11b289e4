"""The options of a training run: their meaning and their limits."""

import dataclasses
from typing import Any

from robustlr.attacks import NORMS
from robustlr.data import MARKS
from robustlr.objectives import DEFAULT_SHARE, METHODS, PENALTIES
from robustlr.ode import SOLVERS, is_fixed
from robustlr.optim import RULES
from robustlr.options import (
    EARLIER_RUNS,
    LARGEST_SEED,
    MOST_INNER_STEPS,
    PRIVATE_ONLY,
    PrivacyOptions,
    Unchosen,
    check_fields,
    flag,
    option,
    refuse,
)
from robustlr.training import _adversarial, _methods, _second_order
from robustlr.training._optimizers import FIRST_ORDER
from robustlr.training._presets import ELLE_PAPER, PRESETS

_PENALTY_ONLY = "penalty_share", "penalty_weight", "penalty_warmup", "penalty_stride"
_ADVERSARIAL_ONLY = (
    "adversarial_steps",
    "adversarial_weight",
    "adversarial_mode",
    "eps_warmup",
    "loss_exponent",
    "penalty",
    "monitor_examples",
    "keep",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(PrivacyOptions):
    """The options of `robustlr train`, one field for each flag. None leaves the choice to the trainer."""

    data: str = option(
        str, "digits, tfds:NAME, a folder of pictures by class or of IDX files, or tables or .npz files", "digits"
    )
    image_size: int | None = option(int, "the side that pictures are brought to (default: their own, up to 128)")
    stream: bool | None = option(bool, "read pictures batch by batch (default: if they would take over 2 GiB)")
    label: str | None = option(str, "a table's target column (default: label)")
    ignore: tuple[str, ...] | None = option(str, "columns that are no features", many=True)
    include: tuple[str, ...] | None = option(str, "columns that are features, though they look like ids", many=True)
    encoding: str | None = option(str, "a text table's, such as cp1250 (default: detected)")
    decimal: str | None = option(str, "a table's decimal mark, where its numbers leave it open", choices=tuple(MARKS))
    model: str | None = option(
        str,
        "mlp, cnn, smooth-cnn, convnet, vgg11, vgg16, vgg11-large, vgg16-large, resnet18, resnet50, preact-resnet18, "
        "ode-mlp, ode-cnn, a WideResNet such as wrn-28-10, vit-b16, a Hugging Face id, a folder, or "
        "package.module:function (default: a pretrained ResNet-18 for a folder of photos of 64 pixels and up; for "
        "other images of 16 and up cnn, or smooth-cnn under --preset robust; else mlp)",
    )
    width: float | None = option(
        float,
        "a multiplier on the channels of cnn, smooth-cnn, convnet, preact-resnet18, ODEs or WideResNets (default: 1)",
        positive=True,
    )
    solver: str | None = option(str, "a neural ODE's solver (default: rk4)", choices=SOLVERS)
    solver_steps: int | None = option(int, "the steps of euler, midpoint or rk4 (default: 2)", most=MOST_INNER_STEPS)
    solver_tolerance: float | None = option(float, "the tolerance of the other solvers (default: 0.001)", positive=True)
    solver_max_steps: int | None = option(int, "the most steps that those may try (default: 64)", most=MOST_INNER_STEPS)
    method: str = option(
        str, "how to train; those after dense are baselines", "robust-dlrt", choices=tuple(_methods.OPTIONS)
    )
    preset: str | None = option(
        str, "defaults for a small model, a robust one, RobustDLRT's code or ELLE's weights", choices=tuple(PRESETS)
    )
    seed: int = option(int, "decides the splits, the initial weights and the batches", 0, low=0, most=LARGEST_SEED)
    warm_start: str | None = option(str, "a finished run, whose model this one starts from")
    freeze: tuple[str, ...] | None = option(
        str, "parameters to leave as they are, by regular expressions to find in their paths", many=True
    )
    train_only: tuple[str, ...] | None = option(str, "freeze all parameters but these, such as head", many=True)
    teacher: str | None = option(str, "a finished run, whose answers this one learns from as well")
    teacher_share: float | None = option(float, "their share of the loss (default: 0.5)", positive=True)
    temperature: float | None = option(float, "what divides both models' logits there (default: 2)", positive=True)

    rank: int | None = option(int, "the starting rank and the largest kept (default: 32, or to suit --compression)")
    tolerance: float | None = option(
        float, "the share of a core's norm that truncation may drop (default: 0.1)", below=1
    )
    compression: float | None = option(float, "in place of a tolerance, the share of all parameters to remove", below=1)
    beta: float | None = option(float, "the spectral regulariser's weight (default: 0.075; from scratch: 0.003)")
    start: str | None = option(
        str,
        "the first factors (default: scratch for the zoo; else calibration, which keeps the model's weights)",
        choices=("scratch", "svd", "calibration"),
    )
    coefficient_steps: int | None = option(int, "the steps between augmentation and truncation (default: 9)")
    settle: float | None = option(float, "the last share of steps, at fixed bases and ranks (default: 0.1)", below=1)
    moments: str | None = option(
        str, "how the optimizer's moments follow the bases (default: transport)", choices=RULES[:2]
    )
    idle_pass: bool | None = option(bool, "train nothing on the batch that augments, as the paper does")
    regularize_ends: bool | None = option(bool, "regularise the dense first and last kernels too")
    band: float | None = option(float, "condlr's largest condition number, less 1 (default: 0.5)")
    sparsity: float | None = option(float, "the weight of svd-prune's penalty on the singular values (default: 0.01)")

    adversarial: str | None = option(str, "train against this attack, at the radius --eps", choices=tuple(METHODS))
    adversarial_steps: int | None = option(
        int, "the steps of pgd and trades (default: 10), or free's replays (8)", most=MOST_INNER_STEPS
    )
    adversarial_weight: float | None = option(float, "the second term's weight in trades (6), gat (10) and nuat (4.5)")
    adversarial_mode: str | None = option(
        str,
        "the model's mode under the training attack (default: inference for trades, gat, nuat and half-batch)",
        choices=("training", "inference"),
    )
    eps_warmup: float | None = option(float, "the first share of steps, with a rising radius (default: 0.25)", below=1)
    loss_exponent: float | None = option(
        float, "q, for the loss (1 - p^q) / q, which gives up on lost examples (default: 0, the cross-entropy)"
    )
    penalty: str | None = option(
        str,
        "a penalty against catastrophic overfitting; with -a, its weight adapts",
        choices=(*PENALTIES, _adversarial.IMAGENET_PENALTY),
    )
    penalty_share: float | None = option(float, f"the weighted penalty over the loss (default: {DEFAULT_SHARE})")
    penalty_weight: float | None = option(float, "in place of a share, the weight itself; with -a, its peak")
    penalty_warmup: float | None = option(
        float, "the first share of steps, with a rising weight (default: 0.5; for --penalty-weight, 0)", below=1
    )
    penalty_stride: int | None = option(int, "measure the penalty on every n-th example of a batch (default: all)")
    monitor_examples: int | None = option(
        int, "how many validation examples to attack after each epoch (default: 512); 0 for none", low=0
    )
    keep: str | None = option(
        str, "the epoch that becomes the model (default: best, by validation APGD)", choices=("best", "last")
    )

    epochs: int = option(int, "passes over the training data", 20)
    batch_size: int | None = option(
        int, "examples per step, over all devices (default: 32; 64 from 10,000 examples; more with --epsilon)"
    )
    optimizer: str = option(
        str,
        "muon and sgd have momentum 0.9; the rest are second-order or min-max; --preset robust may choose muon",
        Unchosen("adamw"),
        choices=(*FIRST_ORDER, *_second_order.DEFAULTS),
    )
    learning_rate: float | None = option(
        float,
        "the peak rate (default: 0.003, or 0.001 for long fine-tuning; muon: ten times that; sgd: 0.05; gda: 0.1; "
        "the others: 0.03)",
        positive=True,
    )
    schedule: str = option(
        str, "the rate after the warm-up", "cosine", choices=("cosine", "constant", "cyclic", "steps")
    )
    warmup: float | None = option(float, "the first share of steps, with a rising rate (default: 0.05)", below=1)
    weight_decay: float | None = option(float, "the decay of kernels and cores (default: 0.01; sgd: 0.0005; snopt: 0)")
    clip: float = option(
        float, "the largest norm of the gradient or, with --epsilon, of each example's; 0 for none", 1.0
    )
    augment: str | None = option(
        str,
        "random shifts, mirror images, or both (default: shift for colour images of 24 pixels and up, else none)",
        choices=("none", "shift", "flip", "shift-flip", "crop-flip"),
    )
    precision: str = option(str, "the type of products and convolutions", "float32", choices=("float32", "bfloat16"))
    validation: float = option(float, "the share of training examples held out", 0.1, below=1)

    damping: float | None = option(float, "what snopt adds to the curvature (default: 0.05)", positive=True)
    coupled_decay: bool | None = option(bool, "precondition snopt's weight decay too, as the game does")
    refresh_every: int | None = option(int, "the steps between refreshes of the curvature (default: 100)")
    r_u: float | None = option(float, "the game's regularisation of the weights (default: 0.001; gda: 0.0009)")
    r_v: float | None = option(float, "that of the adversary (default: 0.01; gda: 1)")
    eps_u: float | None = option(float, "gtsono's damping of the weights (default: 0.044)")
    eps_v: float | None = option(float, "that of the adversary (default: 0.44)")
    batch_adversary: float | None = option(
        float, "take each gradient this far up the batch's own gradient, at twice the cost", positive=True
    )

    norm: str = option(str, "the norm of the attacks", "linf", choices=NORMS)
    eps: tuple[float, ...] | None = option(
        tuple, "their radii in the units of the data, such as 8/255 (default: four); --adversarial takes one"
    )
    attack_examples: int = option(int, "how many test examples to attack; 0 for none", 256, low=0)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.tolerance is not None and self.compression is not None:
            raise ValueError("Give --tolerance or --compression, not both: each decides the ranks.")
        _methods.check_options(self)
        if self.method == "dlrt" and (self.beta or self.regularize_ends):
            raise ValueError("--method dlrt has no regulariser. Use robust-dlrt with --beta or --regularize-ends.")
        if self.freeze and self.train_only:
            raise ValueError("Give --freeze or --train-only, not both: each decides what is trained.")
        if self.warm_start is not None and self.start == "scratch":
            raise ValueError("--start scratch would discard the weights of --warm-start. Leave one of them out.")
        if self.teacher is None:
            refuse(self, ("teacher_share", "temperature"), "needs --teacher, a finished run to learn from.")
        elif self.adversarial == "advmixup":
            raise ValueError("--adversarial advmixup makes its own soft labels, so it cannot go with --teacher.")
        for name in ("teacher_share", "loss_exponent"):
            if (getattr(self, name) or 0) > 1:
                raise ValueError(f"{flag(name)} must be at most 1, got {getattr(self, name)}.")
        self._check_adversarial()
        _second_order.check_options(self)
        if self.epsilon is None:
            refuse(self, (*PRIVATE_ONLY, "microbatch"), "needs a privacy budget, such as --epsilon 6.")
        elif not self.clip:
            raise ValueError("--epsilon needs a --clip above 0: it bounds each example's gradient.")
        elif self._chosen("adversarial") and not self.adversarial:
            raise ValueError(f"--preset {self.preset} trains adversarially, so it cannot go with --epsilon.")
        else:
            refuse(self, ["adversarial"], "cannot go with --epsilon: its objectives and weights couple a batch's rows.")
            refuse(self, EARLIER_RUNS, "cannot go with --epsilon: the guarantee would not cover the earlier run.")

    def _chosen(self, name: str) -> Any:
        return getattr(self, name) or PRESETS.get(self.preset or "", {}).get(name)

    def _check_adversarial(self) -> None:
        for needed, names in (("adversarial", _ADVERSARIAL_ONLY), ("penalty", _PENALTY_ONLY)):
            given = [name for name in names if getattr(self, name) is not None]
            if given and self._chosen(needed) is None:
                example = "n-fgsm" if needed == "adversarial" else "elle-a"
                raise ValueError(f"{flag(given[0])} needs {flag(needed)}, such as {flag(needed)} {example}.")
        if self.solver and not is_fixed(self.solver) and not (self.penalty or "elle").startswith("elle"):
            raise ValueError(f"--penalty {self.penalty} takes second derivatives, which need a solver such as rk4.")
        if (objective := self._chosen("adversarial")) is None:
            if self.preset == ELLE_PAPER:
                raise ValueError(f"--preset {self.preset} needs --adversarial, such as --adversarial fgsm.")
            return
        by_preset = "adversarial" in PRESETS.get(self.preset or "", {})
        if (count := len(self.eps) if self.eps is not None else int(by_preset)) != 1:
            raise ValueError(
                f"{f'--preset {self.preset}' if by_preset else '--adversarial'} needs one radius to train at, such as "
                f"--eps 8/255; got {count}. `robustlr evaluate` measures a finished run at others."
            )
        for name, methods in (("adversarial_steps", _adversarial.STEPS), ("adversarial_weight", _adversarial.WEIGHTS)):
            if getattr(self, name) is not None and objective not in methods:
                raise ValueError(f"{flag(name)} is for {', '.join(methods)}; got --adversarial {objective}.")
        if self.loss_exponent and (self.teacher or objective == "advmixup"):
            raise ValueError("--loss-exponent is for plain labels, and --teacher and advmixup make soft ones.")
        if self.penalty_share is not None and self.penalty_weight is not None:
            raise ValueError("Give --penalty-share or --penalty-weight, not both: each decides the penalty's weight.")
        if self.adversarial == "half-batch" and self.norm != "linf":
            raise ValueError(f"--adversarial half-batch needs --norm linf, got {self.norm}.")
