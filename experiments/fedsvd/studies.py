"""What each scale trains, and what the paper reports for it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from experiments.harness import studies
from experiments.harness.runs import Options
from experiments.harness.studies import Row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(studies.Study):
    """Its rows have options for `FederateConfig`, and their published accuracy in percent.

    Attributes:
        rates: If there are any, each row takes the learning rate that does best on held-out training rows.
        tuning: What differs in the runs that try those rates.
    """

    rates: tuple[float, ...] = ()
    tuning: Options = dataclasses.field(default_factory=dict)


_MINILM: Options = {"model": "sentence-transformers/all-MiniLM-L6-v2", "epsilon": 6, "clients": 6, "per_round": 3}
_MINILM |= {"public_labels": True}  # For a Dirichlet split.
_MINILM |= {"precision": "bfloat16"}  # It takes 0.7 of the time, on a CPU that has the type.
MANY_ROWS: Options = {name: _MINILM[name] for name in ("model", "epsilon", "clients", "public_labels")}
MANY_ROWS |= {"preset": "many-rows"}
_SHORT: Options = {"rounds": 20, "local_steps": 3, "batch_size": 96, "measure_every": 10}
_RATES = 0.5, 1.5, 4.5


def _smoke() -> dict[str, Study]:
    options = _MINILM | {"rounds": 1, "local_steps": 1, "batch_size": 4, "per_round": 1, "max_tokens": 8}
    return {"methods": Study("A check of the script.", "sst2", [Row("fedsvd", [options | {"accountant": "rdp"}])])}


def _cpu() -> dict[str, Study]:
    def arms(methods: Iterable[str], options: Options) -> list[Row]:
        return [Row(method, [_MINILM | options | {"method": method}]) for method in methods]

    methods = "fedavg", "ffa-lora", "fedsvd", "fixed-orthonormal", "alternation"
    control = "The control for the default. Its rate is chosen in short runs, as in `methods`."
    pooled: Options = {"model": _MINILM["model"], "no_privacy": True}
    pooled |= {"clients": 1, "method": "dense", "optimizer": "adam", "rounds": 10, "local_steps": 105, "batch_size": 64}
    return {
        "methods": Study(
            "Does moving the subspace win? 20 rounds of 3 steps.", "sst2", arms(methods, _SHORT), 3, rates=_RATES
        ),
        "default": Study("The command's defaults, but for the precision.", "sst2", [Row("the default", [_MINILM])], 3),
        "many-rows": Study("`--preset many-rows`.", "sst2", [Row("the preset", [MANY_ROWS])], 3),
        "head-many-rows": Study(
            "The control for the preset. Its rate is chosen in runs of 20 rounds.",
            "sst2",
            [Row("head-only, with the preset", [MANY_ROWS | {"method": "head-only"}])],
            3,
            rates=(0.75, 2.25, 6.75),
            tuning={"rounds": 20, "measure_every": 20},
        ),
        "ceiling": Study(
            "All kernels train on the pooled rows, for one pass and with no privacy.",
            "sst2",
            [Row("no privacy", [pooled])],
            1,
            rates=(1e-4, 3e-4),
            tuning={"local_steps": 20},
        ),
        "head-ceiling": Study(
            "Only the head trains on the pooled rows, for one pass and with no privacy.",
            "sst2",
            [Row("head-only, no privacy", [pooled | {"method": "head-only"}])],
            1,
            rates=(0.003, 0.01, 0.03),
            tuning={"local_steps": 20},
        ),
        "head-only": Study(control, "sst2", arms(["head-only"], {}), 3, rates=_RATES, tuning=_SHORT),
    }


_TASKS = "snli", "mnli", "sst2", "qqp", "qnli"
# Lee et al., Tables 1 and 2, in the order of the tasks. MNLI's are matched / mismatched.
_PUBLISHED: dict[float | None, dict[str, str]] = {
    None: {
        "fedavg": "84.16 74.79/75.09 85.89 61.75 71.40",
        "ffa-lora": "82.54 82.75/83.45 94.06 78.00 86.61",
        "flora": "62.17 50.49/50.81 58.99 57.91 62.16",
        "fedex-lora": "70.08 56.85/57.74 59.43 64.86 64.90",
        "fedsvd": "85.70 83.96/84.32 94.26 79.82 88.98",
    },
    6: {
        "fedavg": "61.37 65.45/67.02 89.41 58.59 60.70",
        "ffa-lora": "62.55 55.56/56.39 91.42 64.35 72.39",
        "flora": "39.14 48.01/48.86 91.83 63.18 49.48",
        "fedex-lora": "54.27 54.98/56.02 87.34 53.29 49.86",
        "fedsvd": "72.77 71.68/73.03 91.32 72.42 75.50",
    },
    3: {
        "fedavg": "36.70 49.91/50.53 61.87 55.27 50.00",
        "ffa-lora": "56.96 57.76/59.19 91.08 68.68 62.35",
        "flora": "33.42 41.36/41.81 90.46 57.91 49.68",
        "fedex-lora": "55.62 40.92/41.32 74.29 50.00 49.78",
        "fedsvd": "70.89 70.65/72.02 90.46 72.65 77.10",
    },
}
# Their Table 8: each class's shares, for two classes and for three.
_TWO = 0.196, 0.469, 0.187, 0.018, 0.130, 0.001, 0.020, 0.100, 0.004, 0.089, 0.186, 0.600
_THREE = 0.104, 0.025, 0.673, 0.024, 0.100, 0.073, 0.049, 0.016, 0.007, 0.405, 0.058, 0.465
_THREE += 0.333, 0.168, 0.113, 0.000, 0.064, 0.322  # type: ignore[assignment]
_DIFFERENCES = (
    "Unlike in the authors' code, noise is calibrated to the rounds that each client really joins, clients are drawn "
    "uniformly, and every client takes all its steps. For MNLI, validation is the matched set and test the mismatched."
)


def _paper_arm(dataset: str, method: str, published: str = "", epsilon: float | None = 6, **changes: Any) -> Row:
    options: Options = {"preset": "paper", "model": "FacebookAI/roberta-large", "method": method}
    options |= {"epsilon": epsilon, "public_labels": True} if epsilon else {"no_privacy": True}
    if dataset in _TASKS and not {"clients", "concentration"} & set(changes):
        options["shares"] = _THREE if dataset in ("snli", "mnli") else _TWO
    named = (f"{name.replace('_', ' ')} {value}" for name, value in changes.items() if name != "model")
    return Row(", ".join([method, *named]), [options | changes], published, dataset)


def _across(method: str, figures: str, epsilon: float | None = 6, **changes: Any) -> list[Row]:
    """An arm for each task. A dash stands for one that has no published figure."""
    pairs = zip(_TASKS, figures.split(), strict=True)
    return [_paper_arm(task, method, figure.strip("-"), epsilon, **changes) for task, figure in pairs]


def _paper() -> dict[str, Study]:
    def study(description: str, arms: list[Row], seeds: int = 10) -> Study:
        return Study(f"{description} {_DIFFERENCES}", "", arms, seeds)

    def sweep(name: str, values: Iterable[Any], methods: Iterable[str] = ("fedavg", "ffa-lora", "fedsvd")) -> list[Row]:
        return [_paper_arm("mnli", method, **{name: value}) for method in methods for value in values]

    by_budget = {
        f"epsilon-{epsilon}" if epsilon else "no-privacy": study(
            "Table 2." if epsilon else "Table 1.",
            [arm for method, figures in table.items() for arm in _across(method, figures, epsilon)],
            10 if epsilon else 5,
        )
        for epsilon, table in _PUBLISHED.items()
    }
    smol: Options = {"model": "HuggingFaceTB/SmolLM-360M", "partition_by": "activity_label", "concentration": 0.5}
    hellaswag = {"fedavg": "48.81", "ffa-lora": "49.76", "fedsvd": "51.10"}
    starts = {"ffa-lora": "55.56/56.39", "fixed-orthonormal": "55.58/56.96", "fixed-pissa": "66.32/67.57"}
    starts |= {
        "fedsvd-balanced": "70.76/71.86",
        "fedsvd": "71.68/73.03",
        "orthonormalize-once": "",
        "ffa-lora-scaled": "",
    }
    central = {"clients": 1, "optimizer": "adam", "learning_rate": 1e-5, "schedule": "linear", "local_steps": 200}
    return by_budget | {
        "hellaswag": study("Table 3.", [_paper_arm("hellaswag", *pair, **smol) for pair in hellaswag.items()]),
        "orthonormality": study(
            "Tables 4 and 10, with two more controls.",
            [_paper_arm("mnli", *pair) for pair in starts.items()]
            + [_paper_arm("snli", "fedsvd-balanced", "69.48"), _paper_arm("snli", "fedsvd", "81.16")],
        ),
        "randomized": study(
            "Table 5. Both factorisations are exact here.",
            [
                *_across("fedsvd-randomized", "74.92 72.76/72.74 92.34 76.66 68.76"),
                _paper_arm("qnli", "fedsvd-randomized-10", "79.84"),
            ],
        ),
        "dora": study(
            "Table 11.",
            [_paper_arm("mnli", "fedsvd", "72.12/73.13", dora=True), _paper_arm("mnli", "fedsvd", "71.57/73.03")],
        ),
        "fedrand": study(
            "From the authors' reply to their reviewers.", _across("fedrand", "- 42.14/41.73 90.68 55.15 49.46")
        ),
        "centralised": study(
            "One client trains every kernel and the head, with our own choice of optimizer; the published figures are "
            "for full fine-tuning.",
            _across("dense", "- 90.2/90.2 96.4 92.2 94.7", None, **central),
            3,
        ),
        "clients": study("The number of clients; the values are ours.", sweep("clients", (6, 9, 12)), 5),
        "heterogeneity": study(
            "Dirichlet's parameter; the values are ours.", sweep("concentration", (0.1, 0.2, 0.3, 0.4, 0.5)), 5
        ),
        "period": study("Figure 5.", sweep("period", (1, 2, 5, 10), ["fedsvd"]), 5),
    }


SCALES = {"smoke": _smoke(), "cpu": _cpu(), "paper": _paper()}
