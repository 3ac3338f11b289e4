"""Linear classifiers, whose robust radii are known exactly."""

import functools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

ORDER = {"linf": np.inf, "l2": 2}


def linear(params, x):
    return x.reshape(len(x), -1) @ params["w"] + params["b"]


@functools.cache
def digits(classes=10):
    """Logistic regression on the first digits, and 200 held-out images of them."""
    x, y = load_digits(return_X_y=True)
    x, y = x[y < classes] / 16, y[y < classes]
    split = min(1400, len(y) - 200)
    fit = LogisticRegression(max_iter=500).fit(x[:split], y[:split])
    w, b = (np.concatenate([-part, part]) / 2 if classes == 2 else part for part in (fit.coef_, fit.intercept_))
    params = {"w": np.float32(w.T), "b": np.float32(b)}
    return params, np.float32(x[split : split + 200]).reshape(-1, 8, 8, 1), y[split : split + 200]


def exact_radii(params, x, y, norm, boxed=True):
    """By bisection on the best step towards each boundary, in float64; 0 for a misclassified example."""
    w, x = np.float64(params["w"]).T, np.float64(x).reshape(len(x), -1)
    logits = x @ w.T + params["b"]
    normals, gaps = w[None] - w[y][:, None], logits[np.arange(len(y)), y][:, None] - logits
    room = np.where(normals > 0, 1 - x[:, None], x[:, None]) if boxed else np.inf
    step = lambda time: np.minimum(time[..., None] * (np.abs(normals) if norm == "l2" else normals != 0), room)
    low, high = np.zeros_like(gaps), np.full_like(gaps, 1e6)
    for _ in range(70):
        middle = (low + high) / 2
        reached = (np.abs(normals) * step(middle)).sum(-1) > gaps
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    radii = np.where(high < 1e6, np.linalg.norm(step(high), ORDER[norm], axis=-1), np.inf)
    return np.where(logits.argmax(-1) == y, radii.min(-1), 0)


def assert_honest(result, apply_fn, params, x, y, norm, eps, bounds=(0, 1)):
    """The points are finite and feasible, and the mask is what the model says of them."""
    points = np.asarray(result.adversarial)
    assert points.shape == x.shape and np.isfinite(points).all()
    assert bounds is None or ((bounds[0] <= points) & (points <= bounds[1])).all()
    lengths = np.linalg.norm((points - x).reshape(len(x), -1), ORDER[norm], axis=1)
    assert lengths.max() <= (eps + 1e-6 if norm == "linf" else eps * (1 + 1e-5))
    np.testing.assert_array_equal(result.robust, np.argmax(apply_fn(params, points), -1) == y)
