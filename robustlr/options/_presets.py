"""Named sets of defaults. Explicit options override them, and a method takes those that it has."""

from typing import Any

ELLE_PAPER = "elle-paper"

PRESETS: dict[str, dict[str, Any]] = {
    # These two are ours. `train` adds what follows from the data.
    "compress": {
        "compression": 0.9,
        "beta": 0.003,
        "settle": 0.8,
        "adversarial": "fgsm",
        "monitor_examples": 0,
    },
    "robust": {
        "compression": 0.75,
        "beta": 0.003,
        "settle": 0.9,
        "adversarial": "n-fgsm",
    },
    # The settings of RobustDLRT's code, where they differ from ours.
    "paper": {
        "start": "svd",
        "rank": 150,
        "beta": 0.075,
        "moments": "transport-roots",
        "idle_pass": True,
        "regularize_ends": True,
        "learning_rate": 1e-3,
        "kernel_scale": 0.0,
        "weight_decay": 0.0,
        "warmup": 0.0,
        "augment": "none",
    },
    ELLE_PAPER: {},  # Its weights follow from the penalty and the radius.
}

# What `robust` adds for the zoo's two CNNs on large sets of colour images, as it was tuned on CIFAR-10.
# It was tuned with mirror images, which are the user's to ask for: they turn a left arrow into a right one.
TUNED: dict[str, Any] = {"batch_size": 128, "augment": "none", "loss_exponent": 0.6}
TUNED_RATES = {"adamw": {"learning_rate": 0.01}, "muon": {"learning_rate": 0.06, "weight_decay": 0.03}}
