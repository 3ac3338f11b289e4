"""The options of `federate`, and those that it shares with `coordinate`."""

import dataclasses

from robustlr.federated import CORRECTIONS, RULES
from robustlr.options._data import EncodingOptions, LabelOptions
from robustlr.options._fields import MOST_INNER_STEPS, Options, option
from robustlr.options._run import PRIVATE_ONLY, RunOptions

TEXT_TASKS = "classification", "multiple-choice", "language-model"

_METHODS = (*RULES, "public-subspace", "fedlrt", "dense")
_MOST_ROUNDS = 10**5
_DIRICHLET_ONLY = "concentration", "shares", "partition_by"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """Text."""

    task: str | None = option(
        "by default multiple-choice if rows have choices, else classification", choices=TEXT_TASKS
    )
    text: tuple[str, ...] | None = option("the column of text, or the two of a pair")
    max_tokens: int = option("longer texts are cut", usual=128, low=8)
    head: str = option(
        "a linear layer on the mean token, or transformers' own (default: a trained one that fits, else mean)",
        usual="mean",
        choices=("mean", "stock"),
    )
    model_dropout: bool = option("keep a text model's own dropout on", usual=False)
    precision: str | None = option(
        "of a text model's products in training (default: float32)", choices=("float32", "bfloat16")
    )


TEXT_ONLY = (*TextOptions.names(), "client_column", "partition_by")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClientOptions(Options):
    """Clients and rounds."""

    clients: int = option("how many to divide the rows among", usual=6, common=True)
    client_column: str | None = option("the column that names each row's client")
    public_labels: bool | None = option("declare the labels public, so that a private run may divide by them")
    concentration: float = option(
        "Dirichlet's; lower is more uneven (default: 0.5; with --epsilon, an even split)", usual=0.5, positive=True
    )
    shares: tuple[float, ...] | None = option("each client's share of the first class, and so on")
    partition_by: str | None = option("the column whose values are divided unevenly (default: the labels)")
    rounds: int = option("how many rounds to train", usual=60, most=_MOST_ROUNDS, common=True)
    per_round: int = option("the clients in each round (default: half, and at most 32)")
    sampling: str = option("how they are drawn", usual="balanced", choices=("balanced", "uniform"))
    weighting: str = option("their weights in the mean", usual="rows", choices=("rows", "equal"))
    measure_every: int = option("the rounds between measurements (default: a tenth of all)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(Options):
    """Method."""

    method: str = option(
        "how to train together (default: fedsvd; for a model with no pretraining, dense)", choices=_METHODS, common=True
    )
    rank: int = option("of the adapters (default: 8), or of fedlrt's factors (32)", usual=8)
    alpha: float | None = option("adapters are scaled by alpha / rank (default: the rank)", positive=True)
    targets: str | None = option("a regular expression for the kernels to adapt (default for text: query|value)")
    train_head: bool = option("train the head too", usual=True)
    dora: bool | None = option("use DoRA, with frozen magnitudes")
    adapter_dropout: float | None = option("the share of adapters' inputs to drop", usual=0.0, below=1)
    period: int | None = option("the rounds between refactorisations; 0 for none", usual=1, low=0)
    period_warmup: int | None = option("the first rounds, without any", usual=0, low=0)
    server_momentum: float | None = option(
        "the share of a round's step that is added to the next (default: 0)", below=1
    )
    beta: float = option("the weight of fedlrt's spectral regulariser", usual=0.003)
    tolerance: float = option("the share of a core that fedlrt may drop", usual=0.05, below=1)
    correction: str = option("fedlrt's variance correction", usual="none", choices=CORRECTIONS)

    def _check(self) -> None:
        super()._check()
        if self.method is not None:
            self.refuse(self.unused_by_method(), f"has no meaning with --method {self.method}.")

    def unused_by_method(self) -> list[str]:
        unused = [] if self.method in RULES and RULES[self.method].finish else ["period", "period_warmup"]
        unused += ["server_momentum"] if self.method == "fedlrt" else ["beta", "tolerance", "correction"]
        unused += ["server_momentum"] if self.method in RULES and not RULES[self.method].allows_momentum else []
        unused += ["alpha", "dora", "adapter_dropout"] if self.method in ("fedlrt", "dense") else []
        return unused + (["rank", "targets", "train_head"] if self.method == "dense" else [])


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalOptions(Options):
    """Each client's training."""

    local_steps: int = option("a client's steps in a round", usual=5, most=MOST_INNER_STEPS)
    batch_size: int = option("the expected size of a client's batch", usual=128)
    optimizer: str = option("the clients', new in each round", usual="sgd", choices=("sgd", "adam"))
    learning_rate: float = option("the first rate (default: 1.5; adam: 0.01)", usual=1.5, positive=True)
    schedule: str = option("the rate over the rounds; linear ends at 0", usual="linear", choices=("linear", "constant"))
    clip: float = option(
        "the longest gradient of an example or, without privacy, of a batch, where 0 is none", usual=1.0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class JointOptions(LabelOptions, EncodingOptions, TextOptions, ClientOptions, MethodOptions, LocalOptions, RunOptions):
    """What a simulated federation and a real one have in common."""

    data: tuple[str, ...] = option(
        "a table of text, a folder of them, or what train reads; several are one client each", ("digits",), common=True
    )
    model: str = option("for text, a pretrained model's Hugging Face id or folder; else as in train", common=True)
    preset: str | None = option(
        "many-rows suits private training on tens of thousands of texts; paper has the FedSVD paper's settings",
        choices=("many-rows", "paper"),
        common=True,
    )

    @property
    def divides_by_label(self) -> bool:
        """Whether rows are dealt to clients by shares from a Dirichlet distribution."""
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class FederateConfig(JointOptions):
    """The options of `robustlr federate`, one field for each flag. None leaves the choice to the driver.

    Examples:
        >>> from robustlr import training
        >>> training.FederateConfig(data="reviews", epsilon=6).data
        ('reviews',)
    """

    no_privacy: bool | None = option("train without noise, and with no guarantee", switch=True, common=True)

    @property
    def divides_by_label(self) -> bool:
        told = self.shares or self.client_column or len(self.data) > 1
        return not told and bool(self.no_privacy or self.public_labels)

    def _check(self) -> None:
        if (self.epsilon is None) != bool(self.no_privacy):
            raise ValueError("Give either a privacy budget, such as --epsilon 6, or --no-privacy.")
        if self.no_privacy:
            self.refuse((*PRIVATE_ONLY, "public_labels"), "has no meaning with --no-privacy.")
        elif self.clip == 0:
            raise ValueError("--epsilon needs a --clip above 0: it bounds each example's gradient.")
        if self.client_column is not None or len(self.data) > 1:
            self.refuse(_DIRICHLET_ONLY, "has no meaning when --client-column or several --data give the clients.")
        if self.epsilon and not self.public_labels:
            remedy = "If those may be public, say so with --public-labels; otherwise leave it out, for an even split."
            self.refuse(_DIRICHLET_ONLY, f"makes the clients' sizes reveal the exact label counts. {remedy}")
        if self.shares is not None:
            self.refuse(["concentration"], "has no meaning with --shares.")
        super()._check()
