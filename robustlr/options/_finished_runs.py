"""The options of the commands that take a finished run: `evaluate`, `predict` and `export`."""

import dataclasses
import math

from robustlr.attacks import NORMS
from robustlr.options._data import TableOptions, TextColumnOptions
from robustlr.options._fields import MOST_INNER_STEPS, Options, option
from robustlr.options._run import LARGEST_SEED

FORMATS = "safetensors", "stablehlo", "onnx"
QUANTIZATIONS = "none", "int8"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    """Attacks."""

    eps: tuple[float, ...] | None = option(
        "radii in the units of the data, such as 8/255 (default: the run's middle one)", radii=True
    )
    norm: str | None = option("the norm (default: the run's)", choices=NORMS)
    ensemble: str = option(
        "a version of AutoAttack, or the weaker quick one", "standard", choices=("standard", "plus", "quick")
    )
    limit: int = option("how many random test examples to attack", 1000, most=math.inf)
    seed: int = option("decides those examples and the attacks' draws", 0, low=0, most=LARGEST_SEED)
    data: str | None = option("where the run's data is, if it has moved")
    batch_size: int | None = option("examples per step; lower it if memory runs out")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictOptions(TextColumnOptions, TableOptions):
    """Answers."""

    top: int = option("how many classes to list for each example", 1, most=math.inf)
    batch_size: int = option("examples per step", 64, most=math.inf)
    tokens: int = option("the most tokens that a language model adds to each prompt", 32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Options):
    """Files."""

    format: tuple[str, ...] | None = option("by default all; onnx needs the extra of that name", choices=FORMATS)
    quantize: str | None = option(
        "the ONNX file's weights; other formats keep floats (default: as the run was compressed, or none)",
        choices=QUANTIZATIONS,
    )
    rk4_steps: int | None = option("replace a neural ODE's solver by that many steps of RK4", most=MOST_INNER_STEPS)
