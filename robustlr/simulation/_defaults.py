"""The defaults of a federated run that follow from its data and its other options."""

from typing import Any, TypeVar

from robustlr.options import TEXT_ONLY, JointOptions

ConfigT = TypeVar("ConfigT", bound=JointOptions)

_MOST_DRAWS = 10**8  # Rounds times clients: each round draws among all.
_MOST_PER_ROUND = 32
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
# Chosen on held-out sentences of SST-2, as experiments/fedsvd/README.md describes.
_MANY_ROWS: dict[str, Any] = {
    "rank": 32,
    "targets": "query|key|value|output|up|down|gate",
    "local_steps": 1,
    "batch_size": 1024,
    "server_momentum": 0.8,
    "learning_rate": 0.75,
    "clip": 4.0,
}


def with_defaults(
    config: ConfigT, *, text: bool, pretrained: bool, clients: int, rows: int = 1, generates: bool = False
) -> ConfigT:
    """`config` with every choice made, but for the columns, the targets and the microbatch."""
    preset = _preset(config, text=text, clients=clients)
    config = config.filled({"method": preset.get("method") or ("fedsvd" if pretrained else "dense")})
    usual = JointOptions.usual_values()
    rounds = config.rounds or preset.get("rounds", usual["rounds"])
    per_round = min(-(-clients // 2), _MOST_PER_ROUND)
    defaults = usual | {"clients": clients, "per_round": per_round, "measure_every": -(-rounds // 10)}
    defaults |= {"rank": 32} if config.method == "fedlrt" else {}
    defaults |= config.privacy_defaults(rows) | preset
    defaults |= {"learning_rate": 0.01} if config.optimizer == "adam" and config.preset != "paper" else {}

    unused = [*config.unused_by_method(), *(() if text else TEXT_ONLY)]
    unused += ["head", "train_head"] if generates else []
    unused += [] if config.divides_by_label else ["concentration"]
    config = config.filled({name: value for name, value in defaults.items() if name not in unused})
    if config.per_round > clients:
        raise ValueError(f"--per-round must be at most the {clients} clients, got {config.per_round}.")
    if rounds * clients > _MOST_DRAWS:
        raise ValueError(f"--rounds times --clients must be at most {_MOST_DRAWS:,}, got {rounds:,} and {clients:,}.")
    return config


def _preset(config: JointOptions, *, text: bool, clients: int) -> dict[str, Any]:
    if config.preset == "many-rows":
        if not text:
            raise ValueError("--preset many-rows is for text. Leave it out.")
        return _MANY_ROWS | {"per_round": min(clients, _MOST_PER_ROUND)}
    return _PAPER | ({"clip": 2.0} if config.epsilon else {}) if config.preset else {}
