"""The names of runs and records. Each ends in a digest, so that other settings never find the same file."""

import dataclasses
import hashlib
import json
from typing import Any

from robustlr import training

# A digest depends on the order of the options, and the records under results/ were named in these orders.
_TRAIN_ORDER = """
    data model width method preset seed compression beta start coefficient_steps settle moments idle_pass
    regularize_ends adversarial adversarial_steps adversarial_weight adversarial_mode eps_warmup penalty penalty_share
    penalty_weight penalty_warmup penalty_stride monitor_examples keep epochs batch_size optimizer learning_rate
    schedule warmup weight_decay clip augment precision validation norm eps attack_examples
"""
_FEDERATE_ORDER = """
    epsilon delta accountant unsafe_diagnostics no_privacy data model method preset seed max_tokens head train_head
    clients concentration shares partition_by per_round sampling weighting rounds measure_every rank dora
    adapter_dropout model_dropout precision period period_warmup local_steps batch_size optimizer learning_rate
    schedule clip
"""
_IMPLIED = "task", "public_labels"  # The data and the concentration say them already.


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


def settings_of(config: training.Config | training.FederateConfig, dataset: str) -> dict[str, Any]:
    """The options that are set, with the data's name for its place. The order of the fields does not matter."""
    options = dataclasses.asdict(config) | {"data": dataset}
    first = (_TRAIN_ORDER if isinstance(config, training.Config) else _FEDERATE_ORDER).split()
    names = [*first, *sorted(options.keys() - {*first, *_IMPLIED})]
    return {name: options[name] for name in names if options[name] is not None}
