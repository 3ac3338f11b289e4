"""The paper's Table 9: the condition number of the Hessian in B, for logistic regression on frozen features.

    python -m experiments.fedsvd.hessian --data SST-2/ --out runs/fedsvd

The logit is B A x, so the Hessian is A M A^T, with M the mean of p (1 - p) x x^T. The paper gives neither the rank
nor the rate nor the features' scale, and its code omits the experiment: this is our reconstruction.
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from scipy.special import expit

from experiments.harness import plots
from experiments.harness.arguments import parsed, script_parser
from experiments.harness.tables import median_and_range, write_table
from robustlr import linalg, models
from robustlr.data import Columns, text_pool

Factors = tuple[np.ndarray, np.ndarray]

_BERT = "google-bert/bert-base-uncased"
# The model, the rows, the steps between measurements, and the draws of A.
SCALES = {
    "smoke": ("sentence-transformers/all-MiniLM-L6-v2", 64, 10, 1),
    "cpu": (_BERT, 2000, 1000, 5),
    "paper": (_BERT, None, 1000, 5),
}
PUBLISHED = {
    "FFA-LoRA": "10.18 10.15 9.78 10.09 10.13 10.23",
    "FedSVD, dense SVD": "1.67 1.52 1.51 1.50 1.50 1.51",
    "Top eigenvectors of M": "1.06 1.01 1.02 1.04 1.03 1.02",
}
_RANK, _LOCAL_STEPS, _MEASUREMENTS, _BATCH = 8, 10, 6, 64


def main(argv: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__, SCALES, "runs/fedsvd")
    parser.add_argument("--data", required=True, help="SST-2, or other texts in two classes")
    with parsed(parser, argv) as arguments:
        model, count, interval, draws = SCALES[arguments.scale]
        x, y = features(model, arguments.data, count)

    rows, medians = [], {}
    for name, (start, refactorize) in methods(x).items():
        runs = np.array([list(train(x, y, start(seed), refactorize, interval)) for seed in range(draws)])
        medians[name] = np.median(runs[..., 0], 0)
        held = f"{np.sum(runs[..., 0] <= runs[..., 1] * (1 + 1e-6))} of {runs[..., 0].size}"
        rows.append(
            [name, *(median_and_range(step.tolist(), 1) for step in runs[..., 0].T), held, PUBLISHED.get(name, "")]
        )
    steps = [n * interval for n in range(_MEASUREMENTS)]
    header = ["A", *(f"Step {step}" for step in steps), "The bound holds in", "Published"]
    print(write_table(arguments.out / "hessian", header, rows))

    figure, (axes,) = plots.panels()
    for name, values in medians.items():
        axes.semilogy(steps, values, marker=".", label=name)
    axes.set(xlabel="step", ylabel="condition number (median)")
    plots.save(figure, arguments.out / "hessian.png")


def features(source: str, data: str, count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The first token's last state, and the label, of random training rows."""
    columns = text_pool([data], Columns()).columns
    rows = np.random.default_rng(0).permutation(np.flatnonzero(columns["part"] == "train"))[:count]
    rows = np.array(sorted(rows, key=lambda row: len(columns["text"][row])))
    model = models.load_text_model(jax.random.key(0), source, head="none")
    first, states = jax.jit(lambda params, tokens: model.hidden_states(params, tokens)[:, 0]), []
    for start in range(0, len(rows), _BATCH):
        tokens = model.tokenize(columns["text"][np.resize(rows[start : start + _BATCH], _BATCH)].tolist())
        padding = [(0, 0), (0, -tokens["ids"].shape[1] % 16)]
        states.append(first(model.params, {name: np.pad(array, padding) for name, array in tokens.items()}))
    return np.concatenate(states).astype(float)[: len(rows)], np.unique(columns["label"][rows], return_inverse=True)[1]


def methods(x: np.ndarray) -> dict[str, tuple[Callable[[int], np.ndarray], Callable[..., Factors] | None]]:
    """Each one's first A from a seed, and its step between rounds."""

    def kaiming(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).uniform(-1, 1, (_RANK, x.shape[1])) / x.shape[1] ** 0.5

    def exact(B: np.ndarray, A: np.ndarray) -> Factors:
        with jax.enable_x64():
            B, A = map(np.asarray, jax.jit(linalg.refactorize)(B, A))
        return B, A

    def dense(B: np.ndarray, A: np.ndarray) -> Factors:
        """The product has rank 1, and LAPACK fills the other rows from the coordinate axes."""
        rows = np.linalg.svd(np.pad(B @ A, [(0, _RANK - 1), (0, 0)]), full_matrices=False)[2]
        return B @ A @ rows.T, rows

    def whitened(seed: int) -> np.ndarray:
        A = kaiming(seed)
        return np.linalg.solve(np.linalg.cholesky(_moment(x @ A.T, 0)), A)

    top = np.linalg.eigh(_moment(x, 0))[1][:, : -_RANK - 1 : -1].T
    return {
        "FFA-LoRA": (kaiming, None),
        "FedSVD": (kaiming, exact),
        "FedSVD, dense SVD": (kaiming, dense),
        "Top eigenvectors of M": (lambda seed: top, None),
        "Whitened on the features": (whitened, None),
    }


def train(
    x: np.ndarray, y: np.ndarray, A: np.ndarray, refactorize: Callable[..., Factors] | None, interval: int
) -> Iterator[tuple[float, float]]:
    """Gradient descent on B at the inverse of the largest curvature. Yields the condition number and its bound."""
    B = np.zeros((1, _RANK))
    for step in range((_MEASUREMENTS - 1) * interval + 1):
        if step == 0 or (refactorize and step % _LOCAL_STEPS == 0):
            B, A = refactorize(B, A) if refactorize else (B, A)
            inputs = x @ A.T
            rate = 1 / np.linalg.norm(_moment(inputs, 0), 2)
        logits = inputs @ B[0]
        if step % interval == 0:
            M, Q = _moment(x, logits), np.linalg.qr(A.T)[0]
            bound = np.linalg.cond(A) ** 2 * np.linalg.eigvalsh(M)[-1] / np.linalg.eigvalsh(Q.T @ M @ Q)[0]
            yield np.linalg.cond(A @ M @ A.T), bound
        B = B - rate * (expit(logits) - y) @ inputs / len(y)


def _moment(x: np.ndarray, logits: np.ndarray | float) -> np.ndarray:
    return (x.T * expit(logits) * expit(-logits)) @ x / len(x)


if __name__ == "__main__":
    main()
