"""A finished run as the start or the teacher of another."""

import dataclasses
from typing import Any

from robustlr import data
from robustlr._tree import PyTree
from robustlr.data import READING, fingerprint
from robustlr.deploy import open_run
from robustlr.models import Network, TextModel, share_tokens
from robustlr.options import TEXT_READING, Config, DataOptions, LowRankOptions, SolverOptions, flag
from robustlr.store import RunFolder, decisive, digest
from robustlr.tasks import Task, data_digest, load_task, load_text, task_of
from robustlr.weights import densify, factors_in

_SPLITTING = "seed", "validation", "person_column"


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    """What a run takes from an earlier one.

    Attributes:
        option: The field of `Config` that names it.
        description: That run's run.json.
        network: Its model, with dense kernels.
        params: Its parameters as they were stored.
        text: For text, its model with those.
    """

    option: str
    description: dict[str, Any]
    network: Network
    params: PyTree
    text: TextModel | None = None

    @property
    def task(self) -> Task:
        return task_of(self.description["data"])

    @property
    def digest(self) -> str:
        return digest([self.params, self.network.state])

    def defaults(self, config: LowRankOptions) -> dict[str, Any]:
        """Those with which the model goes on as it is. Without a rank, each kernel keeps its own."""
        before = self.description["config"]
        defaults = {"kernel_scale": before["kernel_scale"]} if "kernel_scale" in before else {}
        if not factors_in(self.params):
            return defaults
        defaults |= {"start": "svd", "rank": None} | ({"beta": before["beta"]} if before.get("beta") else {})
        return defaults if config.rank else defaults | {"tolerance": before.get("tolerance") or 0.0}

    def reads_alike(self, config: DataOptions) -> bool:
        """Whether `config` has its options for reading data."""
        options = decisive(vars(config))
        return all(self.description["config"].get(name) == options.get(name) for name in READING)

    def check_suits(self, config: Config, dataset: data.Dataset, text: TextModel | None) -> None:
        before, facts = self.description["config"], self.description["data"]
        named = f"{flag(self.option)} {getattr(config, self.option)!r}"
        if text and self.text:
            _check_reads_alike(named, self.text, text, dataset.input_shape[0])
        for what, was, now in (
            ("examples of shape", dataset.input_shape if text else tuple(facts["input_shape"]), dataset.input_shape),
            (
                "the target",
                [facts["target"]["name"]] if facts["target"] else [],
                [dataset.target] if dataset.target else [],
            ),
            ("the classes", list(facts["classes"]), list(dataset.classes)),
            ("the columns", _columns(facts["preprocessing"]), _columns(dataset.preprocessing)),
        ):
            if was != now:
                raise ValueError(
                    f"{named} was trained on {what} {_brief(was)}, but --data "
                    f"{config.data} has {_brief(now)}. Give that run's --data, which was {before['data']}."
                )
        split = DataOptions.among(before | {"data": config.data})
        if text and all(getattr(split, name) == getattr(config, name) for name in _SPLITTING):
            return  # The same rows are held out, even if they are cut at another length.
        if fingerprint(dataset) != facts["sha256"] and _digest_of(split, self) == facts["sha256"]:
            remedy = f"Give --seed {split.seed} --validation {split.validation:g}"
            if (people := split.person_column) != config.person_column:
                remedy += " and no --person-column" if people is None else f" --person-column {people!r}"
            remedy += ", as it had"
            raise ValueError(
                f"{named} split this data differently, so it may have trained on examples "
                f"that are now held out. {'Start from a run without --epsilon' if split.epsilon else remedy}."
            )


def read_warm_start(config: Config) -> tuple[Config, EarlierRun]:
    """The run that `config` starts from, and `config` with that run's model."""
    before = _description(config, "warm_start")["config"]
    for name, was in (("model", before["model"]), ("width", before["width"] or 1)):
        if getattr(config, name) not in (None, was):
            raise ValueError(
                f"{flag(name)} is {getattr(config, name)}, but --warm-start {config.warm_start!r} has {was}. "
                f"Leave out {flag(name)}."
            )
    solver = [] if config.solver else SolverOptions.names()
    reading = (*READING, *TEXT_READING) if config.data == before["data"] else ()
    config = config.filled({name: before.get(name) for name in ("model", "width", *solver, *reading)})
    return config, read_earlier(config, "warm_start", config.solver_arguments())


def read_earlier(config: Config, option: str, solver: dict[str, Any] | None = None) -> EarlierRun:
    description = _description(config, option)
    _, network, params, state, text = open_run(getattr(config, option), solver)
    dense = dataclasses.replace(network, params=densify(params), state=state)
    return EarlierRun(option, description, dense, params, text)


def _description(config: Config, option: str) -> dict[str, Any]:
    folder = RunFolder(path := getattr(config, option))
    description = folder.read_json("run.json")
    if description is None or description["command"] not in ("train", "compress") or not folder.model.exists():
        raise ValueError(
            f"{flag(option)} must be a finished run of `robustlr train` or `compress`, but {path!r} is not."
        )
    if config.task not in (None, task := description["data"]["task"]):
        raise ValueError(f"--task is {config.task}, but that of {flag(option)} {path!r} is {task}. Leave one out.")
    return description


def _check_reads_alike(named: str, earlier: TextModel, model: TextModel, tokens: int) -> None:
    a, b = earlier.parse_architecture, model.parse_architecture
    if not share_tokens(earlier, model) or (model.head == "language-model" and a.vocabulary != b.vocabulary):
        raise ValueError(f"{named} has another vocabulary than model {model.source!r}. Take two that share one.")
    if tokens > a.most_tokens:
        raise ValueError(f"{named} reads at most {a.most_tokens} tokens. Give --max-tokens {a.most_tokens}.")


def _columns(preprocessing: dict[str, Any] | None) -> list[Any]:
    features = (preprocessing or {}).get("features", ())
    return [{each["name"]: each["categories"]} if "categories" in each else each["name"] for each in features]


def _digest_of(split: DataOptions, run: EarlierRun) -> str | None:
    """That of the data under another run's split, if it can be split that way."""
    try:
        dataset, _ = load_text(split, run.text) if run.text else load_task(split, run.description)
        return data_digest(dataset, split)
    except ValueError:
        return None


def _brief(values: Any) -> str:
    return str(values) if len(values) <= 12 else f"{values[:3]} and {len(values) - 3} more"
