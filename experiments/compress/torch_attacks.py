"""Attacks on a twin in PyTorch: that of its recovery, and a bridge by which ours can measure it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from experiments.compress.twins import Twin, as_tensor


def attacked(model: Twin, x: torch.Tensor, answers: torch.Tensor, eps: float, steps: int) -> torch.Tensor:
    """The Linf attack of `compress --eps`: pixels at which the model's answers are far from the logits `answers`."""
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    points = (x + eps * (2 * torch.rand_like(x) - 1)).clamp(low, high)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(divergence(model(points.requires_grad_()), answers), points)
        points = (points.detach() + min(2.5 / steps, 1.25) * eps * gradient.sign()).clamp(low, high)
    return points


def divergence(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """The mean KL divergence from the softmax of `answers`."""
    return nn.functional.kl_div(logits.log_softmax(-1), answers.log_softmax(-1), reduction="batchmean", log_target=True)


def in_jax(model: Twin) -> Callable[[Any, jax.Array], jax.Array]:
    """An `apply_fn` that calls the model, and has its gradient for the inputs. It ignores its parameters."""

    def pulled_back(x: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        points = as_tensor(x).requires_grad_()
        return torch.autograd.grad(model.eval()(points), points, as_tensor(cotangent))[0].cpu().numpy()

    @jax.custom_vjp
    def logits(x: jax.Array) -> jax.Array:
        shape = jax.ShapeDtypeStruct((len(x), model.head.out_features), x.dtype)
        return jax.pure_callback(model.logits, shape, x, vmap_method="sequential")

    def backward(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return (jax.pure_callback(pulled_back, shape, x, cotangent, vmap_method="sequential"),)

    logits.defvjp(lambda x: (logits(x), x), backward)
    return lambda _, x: logits(x)
