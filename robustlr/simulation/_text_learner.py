"""Federated training on text."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr import models
from robustlr._tree import PyTree
from robustlr.data import Batch, Pool, batches_by_length, width_ladder
from robustlr.models import read_text_model
from robustlr.options import JointOptions
from robustlr.runtime import hosts
from robustlr.simulation._learner import CALIBRATION_ROWS, Arrays, Facts, Learner, class_numbers
from robustlr.tasks import Classification, NextToken, next_token_inputs, next_token_targets
from robustlr.weights import rounded

_TOKENS_ON_A_CPU = 160, 384  # Fewer waste less on padding in a small batch, and more make products faster.
_TOKENS_ON_ACCELERATORS = 8192


class TextLearner(Learner):
    """Classification, the next token, or multiple choice.

    A decoder learns multiple choice from the right endings alone, and answers with the ending of the best mean log
    likelihood. An ending need not finish its text, so only the task of the next token has an end token. An encoder
    scores each ending with its head.
    """

    product = "adapter"

    def __init__(self, key: jax.Array, config: JointOptions, facts: Facts, *, generates: bool, reading: int) -> None:
        self._config, self._generates, self._has_choices = config, generates, facts["task"] == "multiple-choice"
        classes = tuple(facts["classes"])
        self.task = NextToken() if facts["task"] == NextToken.name else Classification(classes)
        head = "language-model" if self._generates else config.head
        self._model = read_text_model(
            key, config.model, head=head, classes=classes or 1, max_tokens=config.max_tokens, reading=reading
        )
        self.params, self.targets, self.everything = self._model.params, "query|value", "^(backbone/.*kernel|head/.*)$"
        self.head = None if self._generates else "^head/"
        self.description = {"architecture": config.model, "reading": reading, "data": facts}

    def files(self) -> dict[str, bytes]:
        return self._model.files()

    def encode(self, pool: Pool, *, training: bool) -> Arrays:
        columns = pool.columns
        texts, pairs = columns["text"].tolist(), columns["pair"].tolist() if "pair" in columns else None
        if self._has_choices and not (training and self._generates):
            return self._choices(texts, columns["choices"]) | {"y": columns["label"].astype(np.int32)}
        if self._has_choices:
            pairs = [choices[label] for choices, label in zip(columns["choices"], columns["label"], strict=True)]
        if self._generates:
            return next_token_inputs(self._model, texts, pairs, end=self.task.generates)
        return self._model.tokenize(texts, pairs) | {"y": class_numbers(pool, self.task.classes)}

    def in_public_shape(self, train: Arrays) -> Arrays:
        architecture, (rows, *choices, _) = self._model.parse_architecture, train["ids"].shape
        most = [self.description["data"]["choices"]] if choices else []
        if choices > most:
            raise ValueError(f"A row has {choices[0]} choices, and no public one has more than {most[0]}. Remove it.")
        shape = rows, *most, min(self._model.max_tokens, architecture.most_tokens)
        missing = [(0, wanted - found) for wanted, found in zip(shape, train["ids"].shape, strict=True)]
        tokens = {name: np.pad(train[name], missing) for name in ("ids", "mask", "types")}
        return train | tokens | {"ids": np.where(tokens["mask"], tokens["ids"], np.int32(architecture.padding_id))}

    def apply(self, params: PyTree, inputs: Any) -> jax.Array:
        return self._model.apply(params, inputs)

    def sample(self, public: Arrays) -> Any:
        """The longer half of the rows, cut so that none has padding."""
        rows = {name: public[name].reshape(-1, public[name].shape[-1]) for name in ("ids", "mask", "types")}
        lengths = rows["mask"].sum(1)
        width = max(int(np.median(lengths)), 1)
        index = np.argsort(lengths < width, kind="stable")[: min(max(np.sum(lengths >= width), 1), CALIBRATION_ROWS)]
        return {name: array[index, :width] for name, array in rows.items()}

    def score(self, params: PyTree, batch: Arrays, key: jax.Array | None = None) -> jax.Array:
        *lead, width = batch["ids"].shape
        tokens = {name: batch[name].reshape(-1, width) for name in ("ids", "mask", "types")}
        coarse = key is not None and self._config.precision == "bfloat16"
        apply = rounded(self._model._apply_dense) if coarse else self._model.apply
        logits = apply(params, tokens, key if self._config.model_dropout else None)
        if self._generates:
            scores = NextToken().score(logits, next_token_targets(tokens))
            if len(lead) == 1:
                return scores
            logits = jnp.where(scores[2] > 0, -scores[0] / jnp.maximum(scores[2], 1), -1e9)
        if len(lead) == 2:
            logits = jnp.where(batch["mask"][..., 0] > 0, logits.reshape(lead), -1e9)
        return self.task.score(logits, batch["y"])

    def batching(self, train: Arrays, *, fill: bool = True) -> tuple[Any, np.ndarray | None]:
        widths = width_ladder(train["ids"].shape[-1])
        rows = {width: self._rows_at(width, train, fill=fill) for width in widths}
        return {width: min(count, self._config.batch_size) for width, count in rows.items()}, _lengths(train)

    def batches(self, arrays: Arrays) -> list[Batch]:
        return batches_by_length(_lengths(arrays), lambda width: 2 * self._rows_at(width, arrays))

    def export(self, path: Path, params: PyTree) -> None:
        dropout = self._config.adapter_dropout or 0.0
        hosts.on_first(lambda: models.save_difference(path, self._model, params, dropout=dropout))

    def read_product(self, path: Path) -> object:
        return models.load_adapter(path)

    def _rows_at(self, width: int, arrays: Arrays, *, fill: bool = True) -> int:
        on_a_cpu = int(np.clip((3 if fill else 1) * self._config.batch_size, *_TOKENS_ON_A_CPU))
        tokens = on_a_cpu if jax.default_backend() == "cpu" else _TOKENS_ON_ACCELERATORS
        return self._config.microbatch or max(tokens // (width * int(np.prod(arrays["ids"].shape[1:-1]))), 1)

    def _choices(self, texts: list[str], choices: np.ndarray) -> Arrays:
        """`[rows, choices, tokens]`. A row with fewer choices has no tokens in the last ones."""
        counts = np.array([len(offered) for offered in choices])
        contexts = [text for text, count in zip(texts, counts, strict=True) for _ in range(count)]
        endings = [ending for offered in choices for ending in offered]
        tokens = self._model.tokenize(contexts, endings)
        offered = np.arange(counts.max()) < counts[:, None]
        arrays = {name: np.zeros((*offered.shape, array.shape[1]), array.dtype) for name, array in tokens.items()}
        for name, array in arrays.items():
            array[offered] = tokens[name]
        return arrays


def _lengths(arrays: Arrays) -> np.ndarray:
    lengths = arrays["mask"].sum(-1, dtype=np.int32)
    return lengths.reshape(len(lengths), -1).max(1)
