"""Takes a folder of photos to ONNX, dense and compressed, and compares the files. It needs the `onnx` extra.

    python -m experiments.deploy.onnx_speed --data photos/ --out runs/onnx

The same command again resumes the training and repeats the timings, so run it last while nothing else runs.
"""

import functools
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from experiments.harness.arguments import script_parser
from experiments.harness.tables import median_and_range, percentages, write_table
from robustlr import training
from robustlr.runtime import retain_freed_memory

SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"model": "convnet", "image_size": 16, "batch_size": 8, "epochs": 1},
    "cpu": {"image_size": 64, "epochs": 10, "augment": "shift-flip"},
    "paper": {"image_size": 224, "epochs": 10, "augment": "shift-flip"},
}
HEADER = ["Model", "Test %", "MB", "Times smaller", "ms at batch 1", "Times faster", "Largest difference from predict"]
_ROUNDS, _CALLS = 7, 50


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/onnx")
    parser.add_argument("--data", type=Path, required=True, help="a folder of colour photos by class")
    parser.add_argument("--threads", type=int, default=1, help="onnxruntime's")
    arguments = parser.parse_args(argv)
    if not (photo := next(arguments.data.glob("**/*.[jp][pn]g"), None)):
        parser.error(f"--data must hold .jpg or .png files; {arguments.data} has none")
    retain_freed_memory()
    options, scale = onnxruntime.SessionOptions(), SCALES[arguments.scale]
    options.intra_op_num_threads, x = arguments.threads, _prepared(photo, scale["image_size"])

    calls, figures = [], []
    for method in ("dense", "robust-dlrt"):
        run = arguments.out / "runs" / method
        report = training.train(training.Config(data=arguments.data, method=method, attack_examples=0, **scale), run)
        file = training.export(run, formats="onnx")["onnx"]
        calls.append(functools.partial(onnxruntime.InferenceSession(file, options).run, None, {"x": x}))
        difference = np.abs(calls[-1]()[0] - training.predict(run, photo).logits).max()
        figures.append((method, report["clean_accuracy"], file.stat().st_size, difference))

    times = np.array([[timeit.timeit(call, number=_CALLS) / _CALLS for call in calls] for _ in range(_ROUNDS)]).T
    rows = [
        [
            *(method, percentages([accuracy]), f"{size / 1e6:.2f}", f"{figures[0][2] / size:.1f}"),
            *(f"{1000 * statistics.median(own):.2f}", median_and_range(times[0] / own, 2), f"{difference:.0e}"),
        ]
        for (method, accuracy, size, difference), own in zip(figures, times, strict=True)
    ]
    print(write_table(arguments.out / "onnx", HEADER, rows))


def _prepared(path: Path, side: int) -> np.ndarray:
    """As the export's description says, and with nothing of robustlr's."""
    with Image.open(path) as photo:
        photo.draft(None, (2 * side, 2 * side))
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    return np.asarray(upright.resize((side, side), Image.Resampling.BICUBIC), np.float32)[None] / 255


if __name__ == "__main__":
    main()
