"""The options of `compress`."""

import dataclasses

from robustlr.options._adversary import ThreatOptions
from robustlr.options._data import DataOptions
from robustlr.options._fields import Options, option
from robustlr.options._finished_runs import QUANTIZATIONS
from robustlr.options._hosts import MeshOptions
from robustlr.options._model import SolverOptions
from robustlr.options._run import PrivacyOptions

_OF_A_BUDGET = [name for name in PrivacyOptions.names() if name != "person_column"]  # That one also decides splits.
# A run stores these like any other, but they come with its model.
NOT_FOR_COMPRESS = *_OF_A_BUDGET, *SolverOptions.names(), "width", "run"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecoveryOptions(Options):
    """Recovery, in which the small model learns the dense one's answers."""

    recover_steps: int = option(
        "its steps, or 0 for none (default: 1000; 200 for a language model)", low=0, common=True
    )
    batch_size: int = option("examples per step, over all devices (default: 32; 1024 tokens for a language model)")
    learning_rate: float = option(
        "the peak step, as a share of each array's own size (default: up to 0.02, and lower for a wider model or one "
        "that keeps more)",
        positive=True,
        below=1,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressOptions(DataOptions):
    """Calibration and data."""

    model: str = option(
        "a trained model: a Hugging Face id, a folder, package.module:function, or a finished run", common=True
    )
    data: str = option(
        "inputs like those that the model will get, with or without labels (default: a finished run's own)", common=True
    )
    compression: float | None = option("the share of all parameters to remove", positive=True, below=1, common=True)
    megabytes: float | None = option(
        "in its place, the most that the model's file may take", positive=True, common=True
    )
    quantize: str = option(
        "int8 makes the ONNX file about four times smaller again", "none", choices=QUANTIZATIONS, common=True
    )
    speed: float = option("how much multiply-adds count beside parameters in choosing ranks; 0 for not at all", 0.5)
    calibration_examples: int = option("how many decide the ranks and the first factors (default: up to 512)")
    augment: str = option(
        "how images vary in recovery (default: shift-flip for images of 24 pixels and up, else none)",
        choices=("none", "shift", "flip", "shift-flip", "crop-flip"),
    )
    classes: int | None = option("the outputs of package.module:function, if the data has no labels to tell them")
    public_data: bool | None = option("declare that --data holds none of a private run's protected rows", switch=True)
    person_column: str | None = option("the column that names each row's person, so that splits keep people whole")
    run: str | None = option("the finished run that --model names")
    width: float | None = option("that of a finished run's model", positive=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobustnessOptions(ThreatOptions):
    """Keeping a robust model robust."""

    eps: tuple[float, ...] = option(
        "the radius of the attack to withstand, such as 2/255; 0 for none (default: that which a finished run was "
        "trained against)",
        radii=True,
        common=True,
    )

    def _check(self) -> None:
        super()._check()
        if len(self.eps or ()) > 1:
            raise ValueError(f"compress takes one --eps, got {len(self.eps)}. `robustlr evaluate` measures at others.")

    @property
    def radius(self) -> float:
        return max(self.eps or (), default=0.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressConfig(CompressOptions, RecoveryOptions, RobustnessOptions, SolverOptions, MeshOptions):
    """The options of `robustlr compress`, one field for each flag.

    Examples:
        >>> from robustlr import training
        >>> training.CompressConfig(model="runs/digits", megabytes=0.05).quantize
        'none'
    """

    def _check(self) -> None:
        super()._check()
        if not self.model and not self.run:
            raise ValueError("compress needs --model: a Hugging Face id, a folder, an import path or a finished run.")
        if (self.compression is None) == (self.megabytes is None):
            raise ValueError("Give one of --compression, such as 0.9 for a tenth of the size, and --megabytes.")
        self.refuse(_OF_A_BUDGET, "is not for compress, which gives its --data no privacy.")
