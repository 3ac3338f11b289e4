"""The options of a federated run, and their defaults."""

import dataclasses
from typing import Any

from robustlr.data import TASKS
from robustlr.federated import CORRECTIONS, RULES
from robustlr.options import (
    LARGEST_SEED,
    MOST_INNER_STEPS,
    PRIVATE_ONLY,
    PrivacyOptions,
    check_fields,
    filled,
    option,
    private_defaults,
    refuse,
)

METHODS = (*RULES, "public-subspace", "fedlrt", "dense")
TEXT_ONLY = "task", "text", "label", "client_column", "partition_by", "max_tokens", "head", "model_dropout", "precision"

_MOST_ROUNDS = 10**5
_MOST_DRAWS = 10**8  # Rounds times clients: each round draws among all.
_DIRICHLET_ONLY = "concentration", "shares", "partition_by"
_ADAPTERS_ONLY = "alpha", "dora", "adapter_dropout"
_PERIODIC_ONLY = "period", "period_warmup"
_FEDLRT_ONLY = "beta", "tolerance", "correction"
_PAPER: dict[str, Any] = {
    "method": "fedsvd",
    "head": "stock",
    "train_head": False,
    "adapter_dropout": 0.05,
    "model_dropout": True,
    "sampling": "uniform",
    "rounds": 100,
    "local_steps": 10,
    "batch_size": 128,
    "optimizer": "sgd",
    "learning_rate": 0.5,
    "schedule": "constant",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FederateConfig(PrivacyOptions):
    """The options of `robustlr federate`, one field for each flag. None leaves the choice to the driver."""

    no_privacy: bool | None = option(bool, "train without noise, and with no guarantee")
    data: tuple[str, ...] = option(
        str,
        "a table of text, a folder of them, or what train reads; several are one client each",
        ("digits",),
        many=True,
    )
    model: str | None = option(
        str, "for text, a BERT, RoBERTa or Llama-style model's Hugging Face id or folder; else as in train"
    )
    method: str | None = option(
        str, "how to train together (default: fedsvd; for a model with no pretraining, dense)", choices=METHODS
    )
    preset: str | None = option(str, "the FedSVD paper's settings", choices=("paper",))
    seed: int = option(
        int, "decides the partition, the clients of each round and A; never the noise", 0, low=0, most=LARGEST_SEED
    )

    task: str | None = option(
        str, "by default multiple-choice if rows have choices, else classification", choices=TASKS
    )
    text: tuple[str, ...] | None = option(str, "the column of text, or the two of a pair", many=True)
    label: str | None = option(str, "the column of labels (default: label)")
    encoding: str | None = option(str, "a text table's, such as cp1250 (default: detected)")
    max_tokens: int | None = option(int, "longer texts are cut (default: 128)", low=8)
    head: str | None = option(
        str,
        "a linear layer on the mean token, or transformers' own (default: a trained one that fits, else mean)",
        choices=("mean", "stock"),
    )
    train_head: bool | None = option(bool, "train the head too (default: yes)")

    clients: int | None = option(int, "how many to divide the rows among (default: 6)")
    public_labels: bool | None = option(bool, "declare the labels public, so that a private run may divide by them")
    concentration: float | None = option(
        float, "Dirichlet's; lower is more uneven (default: 0.5; with --epsilon, an even split)", positive=True
    )
    shares: tuple[float, ...] | None = option(float, "each client's share of the first class, and so on", many=True)
    partition_by: str | None = option(str, "the column whose values are divided unevenly (default: the labels)")
    client_column: str | None = option(str, "the column that names each row's client")
    per_round: int | None = option(int, "the clients in each round (default: half, and at most 32)")
    sampling: str | None = option(str, "how they are drawn (default: balanced)", choices=("balanced", "uniform"))
    weighting: str | None = option(str, "their weights in the mean (default: rows)", choices=("rows", "equal"))
    rounds: int | None = option(int, "how many (default: 60)", most=_MOST_ROUNDS)
    measure_every: int | None = option(int, "the rounds between measurements (default: a tenth of all)")

    rank: int | None = option(int, "of the adapters (default: 8), or of fedlrt's factors (32)")
    alpha: float | None = option(float, "adapters are scaled by alpha / rank (default: the rank)", positive=True)
    targets: str | None = option(str, "a regular expression for the kernels to adapt (default for text: query|value)")
    dora: bool | None = option(bool, "use DoRA, with frozen magnitudes")
    adapter_dropout: float | None = option(float, "the share of adapters' inputs to drop (default: 0)", below=1)
    model_dropout: bool | None = option(bool, "keep a text model's own dropout on (default: no)")
    precision: str | None = option(
        str, "of a text model's products in training (default: float32)", choices=("float32", "bfloat16")
    )
    period: int | None = option(int, "the rounds between refactorisations; 0 for none (default: 1)", low=0)
    period_warmup: int | None = option(int, "the first rounds, without any (default: 0)", low=0)
    beta: float | None = option(float, "the weight of fedlrt's spectral regulariser (default: 0.003)")
    tolerance: float | None = option(float, "the share of a core that fedlrt may drop (default: 0.05)", below=1)
    correction: str | None = option(str, "fedlrt's variance correction (default: none)", choices=CORRECTIONS)

    local_steps: int | None = option(int, "a client's steps in a round (default: 5)", most=MOST_INNER_STEPS)
    batch_size: int | None = option(int, "the expected size of a client's batch (default: 128)")
    optimizer: str | None = option(str, "the clients', new in each round (default: sgd)", choices=("sgd", "adam"))
    learning_rate: float | None = option(float, "the first rate (default: 1.5; adam: 0.01)", positive=True)
    schedule: str | None = option(
        str, "the rate over the rounds (default: linear, to 0)", choices=("linear", "constant")
    )
    clip: float | None = option(
        float, "the longest gradient of an example or, without privacy, of a batch, where 0 is none (default: 1)"
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if (self.epsilon is None) != bool(self.no_privacy):
            raise ValueError("Give either a privacy budget, such as --epsilon 6, or --no-privacy.")
        if self.no_privacy:
            refuse(self, (*PRIVATE_ONLY, "public_labels"), "has no meaning with --no-privacy.")
        elif self.clip == 0:
            raise ValueError("--epsilon needs a --clip above 0: it bounds each example's gradient.")
        if self.client_column is not None or len(self.data) > 1:
            refuse(self, _DIRICHLET_ONLY, "has no meaning when --client-column or several --data give the clients.")
        if self.epsilon and not self.public_labels:
            remedy = "If those may be public, say so with --public-labels; otherwise leave it out, for an even split."
            refuse(self, _DIRICHLET_ONLY, f"makes the clients' sizes reveal the exact label counts. {remedy}")
        if self.shares is not None:
            refuse(self, ["concentration"], "has no meaning with --shares.")
        if self.method is not None:
            refuse(self, _unused(self.method), f"has no meaning with --method {self.method}.")


def with_defaults(
    config: FederateConfig, *, text: bool, pretrained: bool, clients: int, rows: int = 1, generates: bool = False
) -> FederateConfig:
    """`config` with every choice made, but for the columns, the targets and the microbatch."""
    preset = _PAPER if config.preset else {}
    if config.preset and config.epsilon:
        preset = preset | {"clip": 2.0}
    config = filled(config, {"method": preset.get("method") or ("fedsvd" if pretrained else "dense")})
    rounds = config.rounds or preset.get("rounds", 60)
    defaults: dict[str, Any] = {
        "max_tokens": 128,
        "head": "mean",
        "train_head": True,
        "clients": clients,
        "concentration": 0.5,
        "per_round": min(-(-clients // 2), 32),
        "sampling": "balanced",
        "weighting": "rows",
        "rounds": rounds,
        "measure_every": -(-rounds // 10),
        "rank": 32 if config.method == "fedlrt" else 8,
        "adapter_dropout": 0.0,
        "model_dropout": False,
        "period": 1,
        "period_warmup": 0,
        "beta": 0.003,
        "tolerance": 0.05,
        "correction": "none",
        "local_steps": 5,
        "batch_size": 128,
        "optimizer": "sgd",
        "learning_rate": 0.01 if config.optimizer == "adam" else 1.5,
        "schedule": "linear",
        "clip": 1.0,
        **(private_defaults(rows) if config.epsilon else {}),
        **preset,
    }
    unused = [*_unused(str(config.method)), *(() if text else TEXT_ONLY)]
    unused += ["head", "train_head"] if generates else []
    unused += ["concentration"] if config.shares or config.client_column or len(config.data) > 1 else []
    unused += ["concentration"] if config.epsilon and not config.public_labels else []
    config = filled(config, {name: value for name, value in defaults.items() if name not in unused})
    if config.per_round and config.per_round > clients:
        raise ValueError(f"--per-round must be at most the {clients} clients, got {config.per_round}.")
    if rounds * clients > _MOST_DRAWS:
        raise ValueError(f"--rounds times --clients must be at most {_MOST_DRAWS:,}, got {rounds:,} and {clients:,}.")
    return config


def _unused(method: str) -> list[str]:
    unused = [] if method in RULES and RULES[method].finish else [*_PERIODIC_ONLY]
    unused += [] if method == "fedlrt" else _FEDLRT_ONLY
    unused += _ADAPTERS_ONLY if method in ("fedlrt", "dense") else []
    return unused + (["rank", "targets", "train_head"] if method == "dense" else [])
