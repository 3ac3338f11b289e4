"""Copies a ResNet of timm with each convolution at another scale. Its BatchNorm statistics follow, and so it computes
the same but for their epsilon.

python -m experiments.robustdlrt.rescale --out runs/rescaled-resnet
"""

import argparse
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

from robustlr.tasks import PHOTO_MODEL


def rescaled(tensors: dict[str, np.ndarray], low: float, high: float, seed: int) -> dict[str, np.ndarray]:
    """Each kernel's factor is log-uniform between `low` and `high`."""
    rng, changed = np.random.default_rng(seed), {}
    for name in sorted(name for name, tensor in tensors.items() if tensor.ndim == 4):
        factor = float(np.exp(rng.uniform(np.log(low), np.log(high))))
        norm = re.sub(r"conv(\d)$", r"bn\1", name.removesuffix(".weight")).replace("downsample.0", "downsample.1")
        for key, power in ((name, 1), (f"{norm}.running_mean", 1), (f"{norm}.running_var", 2)):
            changed[key] = tensors[key] * factor**power
    return tensors | changed


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=PHOTO_MODEL, help="a Hugging Face id")
    parser.add_argument("--factors", nargs=2, type=float, default=(0.05, 10.0), metavar=("LOW", "HIGH"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    given = parser.parse_args(argv)
    low, high = given.factors
    if given.out.exists() or not 0 < low <= high:
        parser.error("--out must be new, and --factors positive and in order.")
    config, weights = (hf_hub_download(given.model, name) for name in ("config.json", "model.safetensors"))
    tensors = rescaled(safetensors.numpy.load_file(weights), low, high, given.seed)
    given.out.mkdir(parents=True)
    shutil.copyfile(config, given.out / "config.json")
    safetensors.numpy.save_file(tensors, given.out / "model.safetensors")


if __name__ == "__main__":
    main()
