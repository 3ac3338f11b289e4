"""The options of RobustDLRT, and of the baselines that its paper compares with."""

import dataclasses

from robustlr.optim import RULES as MOMENT_RULES
from robustlr.options._fields import Options, option

ADAPTIVE = "robust-dlrt", "dlrt"

_FACTORS = "rank", "compression", "start"
_CYCLES = "coefficient_steps", "settle", "moments", "idle_pass", "regularize_ends"
# Each method's own options.
METHOD_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(ADAPTIVE, (*_FACTORS, "tolerance", "beta", *_CYCLES)),
    "dense": (),
    "full-rank": ("beta",),
    "cayley": (),
    "projected": (),
    "simultaneous": (*_FACTORS, "beta"),
    "condlr": (*_FACTORS, "band"),
    "svd-prune": (*_FACTORS, "tolerance", "sparsity"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRankOptions(Options):
    """Low rank."""

    method: str = option(
        "how to train; those after dense are baselines", "robust-dlrt", choices=tuple(METHOD_OPTIONS), common=True
    )
    compression: float | None = option(
        "the share of all parameters to remove, in place of a tolerance (default: up to 0.9 for a pretrained image "
        "model)",
        below=1,
        common=True,
    )
    rank: int | None = option(
        "the starting rank and the largest kept (default: 32, a quarter of a text model's width, or to suit "
        "--compression)",
        usual=32,
    )
    tolerance: float | None = option(
        "the share of a core's norm that truncation may drop (default: 0.1; for text 0.02)", usual=0.1, below=1
    )
    beta: float = option("the spectral regulariser's weight", usual=0.003)
    start: str = option(
        "the first factors (default: scratch for the zoo; else calibration, which keeps the model's weights)",
        usual="calibration",
        choices=("scratch", "svd", "calibration"),
    )
    coefficient_steps: int = option("the steps between augmentation and truncation", usual=9)
    settle: float = option(
        "the last share of steps, at fixed bases and ranks (default: 0.1; 0.8 with the default --compression)",
        usual=0.1,
        below=1,
    )
    moments: str = option("how the optimizer's moments follow the bases", usual="transport", choices=MOMENT_RULES[:2])
    idle_pass: bool = option("train nothing on the batch that augments, as the paper does", usual=False)
    regularize_ends: bool = option("regularise the dense first and last kernels too", usual=False)
    band: float = option("condlr's largest condition number, less 1", usual=0.5)
    sparsity: float = option("the weight of svd-prune's penalty on the singular values", usual=0.01)

    def _check(self) -> None:
        super()._check()
        if self.tolerance is not None and self.compression is not None:
            raise ValueError("Give --tolerance or --compression, not both: each decides the ranks.")
        self.refuse(unused_options(self.method), f"has no meaning with --method {self.method}. Leave one out.")
        if self.method == "dlrt" and (self.beta or self.regularize_ends):
            raise ValueError("--method dlrt has no regulariser. Use robust-dlrt with --beta or --regularize-ends.")

    @property
    def has_factors(self) -> bool:
        return "rank" in METHOD_OPTIONS[self.method]

    @property
    def truncates(self) -> bool:
        return "tolerance" in METHOD_OPTIONS[self.method]

    @property
    def adapts_ranks(self) -> bool:
        return self.method in ADAPTIVE


def unused_options(method: str) -> list[str]:
    """Those of `LowRankOptions` that only other methods have."""
    return [name for name in LowRankOptions.names() if name not in ("method", *METHOD_OPTIONS[method])]
