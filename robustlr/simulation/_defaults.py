"""The defaults of a federated run that follow from its data and its other options."""

from typing import Any, TypeVar

from robustlr.options import TEXT_ONLY, JointOptions

ConfigT = TypeVar("ConfigT", bound=JointOptions)

_MOST_DRAWS = 10**8  # Rounds times clients: each round draws among all.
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


def with_defaults(
    config: ConfigT, *, text: bool, pretrained: bool, clients: int, rows: int = 1, generates: bool = False
) -> ConfigT:
    """`config` with every choice made, but for the columns, the targets and the microbatch."""
    preset = _PAPER if config.preset else {}
    if config.preset and config.epsilon:
        preset = preset | {"clip": 2.0}
    config = config.filled({"method": preset.get("method") or ("fedsvd" if pretrained else "dense")})
    usual = JointOptions.usual_values()
    rounds = config.rounds or preset.get("rounds", usual["rounds"])
    defaults = usual | {"clients": clients, "per_round": min(-(-clients // 2), 32), "measure_every": -(-rounds // 10)}
    defaults |= {"rank": 32} if config.method == "fedlrt" else {}
    defaults |= {"learning_rate": 0.01} if config.optimizer == "adam" else {}
    defaults |= config.privacy_defaults(rows) | preset

    unused = [*config.unused_by_method(), *(() if text else TEXT_ONLY)]
    unused += ["head", "train_head"] if generates else []
    unused += [] if config.divides_by_label else ["concentration"]
    config = config.filled({name: value for name, value in defaults.items() if name not in unused})
    if config.per_round > clients:
        raise ValueError(f"--per-round must be at most the {clients} clients, got {config.per_round}.")
    if rounds * clients > _MOST_DRAWS:
        raise ValueError(f"--rounds times --clients must be at most {_MOST_DRAWS:,}, got {rounds:,} and {clients:,}.")
    return config
