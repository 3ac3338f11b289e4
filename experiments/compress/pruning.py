"""The Torch-Pruning control: structured pruning to our size, then our distillation for as long as ours took.

How it prunes, and its learning rate, are chosen by short trials on the validation split. Those cost it no time.
"""

import copy
import dataclasses
import itertools
import math
import operator
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import nn
from torch_pruning.pruner import BasePruner
from torch_pruning.pruner.importance import GroupHessianImportance, GroupTaylorImportance

from experiments.compress.torch_attacks import attacked, divergence, in_jax
from experiments.compress.twins import Twin, as_tensor, twin_of
from experiments.harness.records import Record
from robustlr.data import PADDING, training_batches
from robustlr.training import compressing

_WARMUP = 0.05
_TRIAL = 0.03  # Of the recovery's time.
_FIRST_RATE = {"text": 3e-4, "other": 1e-3}
_RATE_FACTOR = 3.0
_MOST_RATE_MOVES = 3
_JUDGED = {"tokens": 2**12, "examples": 2**9}  # Of the validation split.
_GRADIENT_EXAMPLES = 8
_LEAST_KEPT = 0.8  # Of the channels, in one round.
_AIM = 0.99  # Of the size, so that the rounds end.
_IMPORTANCES = {"hessian": GroupHessianImportance, "taylor": GroupTaylorImportance}


class Pruned(NamedTuple):
    apply: Callable[[Any], np.ndarray]
    differentiable: Callable[[Any, jax.Array], jax.Array]
    facts: Record


class Recipe(NamedTuple):
    """One way to share out the size.

    Attributes:
        ranking: Channels compete in their layer (`local`), with those of layers that are wired alike (`isomorphic`)
            or with all (`global`).
        normalizer: What a layer's importances are divided by, if anything.
        narrowing: A transformer that keeps the share `k` of its heads and neurons keeps `k ** narrowing` of its width.
        importance: The library's `hessian`, or its `taylor` on each gradient's root mean square.
    """

    ranking: str
    normalizer: str | None
    narrowing: float = 0.0
    importance: str = "hessian"


def pruned(plan: compressing.Plan, *, seconds: float | None) -> Pruned:
    """A model of at most `plan.size` parameters, which has recovered for `seconds`."""
    torch.manual_seed(plan.config.seed)
    dense, seconds = twin_of(plan), seconds or 0.0
    if plan.config.radius:
        plan = dataclasses.replace(plan, calibration=compressing.attacked_calibration(plan))
    fisher, judge, inputs = _fisher(plan, dense), _judge(plan, dense), _inputs(plan)
    trials: list[Record] = []

    def tried(recipe: Recipe, start: Twin, rate: float) -> float:
        student = copy.deepcopy(start)
        _recover(plan, inputs, student, dense, rate, _TRIAL * seconds)
        distance = judge(student)
        trials.append(recipe._asdict() | {"learning_rate": rate if seconds else None, "divergence": distance})
        return math.inf if distance is None else distance

    rate = _FIRST_RATE["text" if plan.task.reads_text else "other"]

    def candidate(recipe: Recipe) -> tuple[float, Recipe, Twin]:
        start = _shrunk(plan, dense, fisher, recipe)
        return tried(recipe, start, rate), recipe, start

    best = min(map(candidate, _recipes(plan, dense)), key=operator.itemgetter(0))
    least, recipe, student = min(best, candidate(best[1]._replace(importance="taylor")), key=operator.itemgetter(0))
    if seconds:
        rate = _best_rate(lambda rate: tried(recipe, student, rate), rate, least)
    steps, taken = _recover(plan, inputs, student, dense, rate, seconds)
    facts: Record = {"parameters": student.size(), "steps_taken": steps, "recovery_seconds": round(taken, 2)}
    facts |= {"torch_pruning": version("torch-pruning")}
    settings = recipe._asdict() | {"learning_rate": rate if seconds else None}
    return Pruned(student.logits, in_jax(student), facts | settings | {"trials": trials})


def _judge(plan: compressing.Plan, dense: Twin) -> Callable[[Twin], float | None]:
    """A model's divergence from the dense one on the validation split; with a radius, under attack."""
    split = plan.dataset.validation
    count = max(_JUDGED["tokens"] // split.x.shape[1], 1) if plan.task.generates else _JUDGED["examples"]
    split = split.sample(plan.config.seed, count)
    if not plan.config.radius:
        likeness = compressing.Likeness(plan, split)
        return lambda model: likeness.of(model.logits)[0]["divergence"]
    x, answers = as_tensor(split.inputs()), as_tensor(dense.logits(split.inputs()))

    def under_attack(model: Twin) -> float:
        points = attacked(model.eval(), x, answers, plan.config.radius, compressing.JUDGING_STEPS)
        return divergence(model(points), answers).item()

    return under_attack


def _best_rate(divergence_at: Callable[[float], float], first: float, least: float) -> float:
    """Goes down from `first`, whose divergence is `least`, for as long as that helps. If it never does, up."""
    rate = first
    for factor in (1 / _RATE_FACTOR, _RATE_FACTOR):
        for _ in range(_MOST_RATE_MOVES):
            if (found := divergence_at(rate * factor)) >= least:
                break
            rate, least = rate * factor, found
        if rate != first:
            break
    return rate


def _recipes(plan: compressing.Plan, dense: Twin) -> list[Recipe]:
    normalizers = None, "mean"
    if dense.stream is None:
        shared = itertools.product(("global", "isomorphic"), normalizers)
        return [Recipe("local", None), *itertools.starmap(Recipe, shared)]
    tables = sum(layer.weight.numel() for layer in dense.modules() if isinstance(layer, nn.Embedding))
    narrowings = (0.0, 0.25, 1.0) if tables < 0.8 * plan.size else (0.5, 1.0, 2.0)
    return [Recipe("isomorphic", *each) for each in itertools.product(normalizers, narrowings)]


def _answers(plan: compressing.Plan, model: Twin, x: torch.Tensor) -> torch.Tensor:
    """Logits at the distillation's temperature: a row for each example, or for each real token."""
    if not plan.task.generates:
        return model(x) / compressing.temperature(plan.task)
    logits, real = model(x), x != PADDING
    return logits.flatten(0, 1) if real.all() else logits[real]


def _fisher(plan: compressing.Plan, dense: Twin) -> list[torch.Tensor]:
    """The diagonal of the Fisher matrix, up to a factor, for each array.

    Under labels drawn from the model, the examples' gradients are independent and of mean zero, so the square of
    their sum estimates the sum of their squares. The library's own `accumulate_grad` keeps only the last batch.
    """
    parameters = list(dense.parameters())
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for batch in plan.calibration:
        for x in as_tensor(batch).split(_GRADIENT_EXAMPLES):
            logits = _answers(plan, dense, x)
            labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
            loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
            for total, gradient in zip(totals, torch.autograd.grad(loss, parameters), strict=True):
                total.addcmul_(gradient, gradient)
    return totals


def _shrunk(plan: compressing.Plan, dense: Twin, fisher: list[torch.Tensor], recipe: Recipe) -> Twin:
    """The library takes a share of the channels and not a size, so rounds that get smaller close in from above."""
    model, kept = copy.deepcopy(dense), 1.0
    for parameter, curvature in zip(model.parameters(), fisher, strict=True):
        # The importance reads it there, and pruning cuts it along with the array.
        parameter.grad = curvature if recipe.importance == "hessian" else curvature.sqrt()
    # The size falls no faster than this power of the share that is kept.
    order = 1 + recipe.narrowing if model.stream is not None else 2 if recipe.ranking == "local" else 4
    example = as_tensor(plan.calibration[0][:1])
    while (size := model.size()) > plan.size:
        share = max((_AIM * plan.size / size) ** (1 / order), _LEAST_KEPT)
        kept *= share
        _prune(model, recipe, example, share, heads=round(kept * _count_heads(dense)))
        if model.size() == size:
            raise ValueError(f"{recipe} cannot go below {size:,} parameters; {plan.size:,.0f} were asked for.")
    model.zero_grad()
    torch.optim.swa_utils.update_bn(map(as_tensor, plan.calibration), model)
    return model


def _count_heads(model: Twin) -> int:
    return sum(model.heads().values()) // 3


def _prune(model: Twin, recipe: Recipe, example: torch.Tensor, share: float, heads: int) -> None:
    """Keeps that `share` of the channels, and so many whole attention heads."""
    measure = _IMPORTANCES[recipe.importance](group_reduction="sum", normalizer=recipe.normalizer)

    def importance(group: Any) -> torch.Tensor:
        scores = measure(group)
        scores[scores.argmax()] = math.inf  # A layer that would lose every channel would not be pruned at all.
        return scores

    options: dict[str, Any] = {}
    if model.stream is not None:
        heads = max(heads, len(model.heads()) // 3)
        options = {
            "pruning_ratio_dict": {model.stream: 1 - share**recipe.narrowing},
            "num_heads": model.heads(),
            "prune_head_dims": False,
            "prune_num_heads": heads < _count_heads(model),
            "head_pruning_ratio": max(1 - (heads + 0.5) / _count_heads(model), 0),  # It rounds down what it keeps.
        }
    BasePruner(
        model,
        example,
        importance,
        pruning_ratio=1 - share,
        global_pruning=recipe.ranking != "local",
        isomorphic=recipe.ranking == "isomorphic",
        ignored_layers=[model.head],
        out_channel_groups={},  # Its default is one dictionary, which every pruner would add its layers to.
        **options,
    ).step()
    model.tie()


def _inputs(plan: compressing.Plan) -> Callable[[int], torch.Tensor]:
    """Gives a step's inputs, varied as ours are."""
    config, train, key = plan.config, plan.dataset.train, plan.key("recovery")
    batch_of = training_batches(train.x, config.batch_size, config.seed, finely=True)
    varied = jax.jit(lambda step, x: compressing.varied(plan, key, step + 1, x))
    return lambda step: as_tensor(varied(step, batch_of(step).cut(train.x[batch_of(step).rows])))


def _recover(
    plan: compressing.Plan,
    inputs: Callable[[int], torch.Tensor],
    student: Twin,
    dense: Twin,
    rate: float,
    seconds: float,
) -> tuple[int, float]:
    """Distils in place, without dropout, and gives the steps and the seconds taken. BatchNorm is in training mode."""
    if not seconds:
        return 0, 0.0
    optimizer = torch.optim.AdamW(student.parameters(), rate, betas=(0.9, 0.99), fused=True)
    for layer in student.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()
    steps, spent, began = 0, 0.0, time.monotonic()
    while spent < seconds:
        x = inputs(steps)
        with torch.no_grad():
            teacher = _answers(plan, dense, x)
        if radius := plan.config.radius:
            points = attacked(
                student, x, teacher * compressing.temperature(plan.task), radius, compressing.ATTACK_STEPS
            )
            x = torch.where(as_tensor(compressing.left_clean(len(x), steps + 1))[:, None, None, None], x, points)
        divergence(_answers(plan, student, x), teacher).backward()
        if nn.utils.clip_grad_norm_(student.parameters(), 1.0).isfinite():
            done = (spent + time.monotonic() - began) / 2 / seconds
            optimizer.param_groups[0]["lr"] = rate * max(min(done / _WARMUP, (1 - done) / (1 - _WARMUP)), 0)
            optimizer.step()
        optimizer.zero_grad()
        steps, spent = steps + 1, time.monotonic() - began
    return steps, spent
