"""The model that a finished run leaves behind."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.deploy._finished_run import FinishedRun, open_export, open_run
from robustlr.models import TextModel, packed_texts
from robustlr.runtime import as_path
from robustlr.tasks import Task
from robustlr.weights import factored


@dataclasses.dataclass(frozen=True)
class Trained:
    """A finished run's model. Calling it on a batch gives the logits or, for regression, the values `[batch, 1]`.

    A text model is called on a list of texts, and perhaps a list of their pairs.

    Attributes:
        apply_fn: `apply_fn(params, x)`, compiled and in inference mode, as the attacks take it. Pixels are
            floats in [0, 1], channels last. A `stochastic` model's takes a key too, and a text model's takes what
            `tokenize` gives.
        params: The compact parameters.
        classes: The name of each logit; none for regression.
        input_shape: The shape of one example. Texts may have any length.
        preprocessing: How `predict` turns a picture or a table's row into an input. None if it takes only arrays.
        bounds: (0, 1) if its inputs are pixels, and else None.
        one_draw: For a random model, `one_draw(params, x)` has the same noise in every call. Calling the model uses it.
        task: What the outputs mean. By default they are the logits of `classes`.
        text: For text, the `models.TextModel` with these parameters.
    """

    apply_fn: Callable[..., jax.Array]
    params: PyTree
    classes: tuple[str, ...]
    input_shape: tuple[int, ...]
    preprocessing: dict[str, Any] | None = None
    bounds: tuple[float, float] | None = None
    one_draw: Callable[[PyTree, jax.Array], jax.Array] | None = None
    task: Task | None = None
    text: TextModel | None = None

    @property
    def stochastic(self) -> bool:
        """Whether the model draws noise in inference mode. Pass it on to the attacks."""
        return self.one_draw is not None

    def __call__(self, x: Any, pairs: Sequence[str] | None = None) -> jax.Array:
        is_tokenised = getattr(x, "dtype", None) == np.int32
        if pairs is not None or (self.text and not is_tokenised):
            x = self.tokenize(x, pairs)
        return (self.one_draw or self.apply_fn)(self.params, x)

    def tokenize(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> np.ndarray:
        """The input of `apply_fn`, `[texts, longest]` of int32. `text.tokenize` gives the ids and the mask apart."""
        return packed_texts(self._text_model("tokenize"), texts, pairs)

    def generate(
        self, prompts: Sequence[str], *, tokens: int = 32, key: jax.Array | None = None, temperature: float = 1.0
    ) -> list[str]:
        """A language model's continuation of each prompt, as in `models.TextModel.generate`."""
        model = dataclasses.replace(self._text_model("generate"), params=self.params)
        return model.generate(prompts, tokens=tokens, key=key, temperature=temperature)

    def _text_model(self, what: str) -> TextModel:
        if self.text is None:
            raise ValueError(f"{what} is for text models, and this one takes arrays of shape {self.input_shape}.")
        return self.text


def load(run: str | os.PathLike[str], *, rk4_steps: int | None = None) -> Trained:
    """The model of a finished run, or of its export's safetensors. It needs neither data nor pretrained weights.

    Only a federated text run does need those weights, into which its adapter is merged.

    A run of `--model package.module:function` imports and calls that function. `rk4_steps` replaces a neural
    ODE's solver by that many steps of RK4, so that an attack can see past a solver that masks gradients.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> training.load("runs/digits")(jnp.zeros((3, 8, 8, 1))).shape
        (3, 10)
    """
    solver, path = fixed_grid(rk4_steps), as_path(run)
    if (file := path / "model.safetensors").is_file() or (file := path).is_file():
        return _trained(open_export(file, solver))
    return _trained(open_run(run, solver))


def _trained(run: FinishedRun) -> Trained:
    description, network, params, state, text = run
    facts = description["data"]
    infer, shape = factored(network.infer), tuple(facts["input_shape"])

    def checked(x: jax.Array) -> jax.Array:
        if text and (x.ndim != 2 or x.dtype != np.int32):
            raise ValueError(f"x must be what `tokenize` gives, int32 [texts, length]; got {x.dtype} {x.shape}.")
        if not text and (x.shape[1:] != shape or x.dtype.kind in "biu"):
            raise ValueError(
                f"x must be floats of shape [batch, {', '.join(map(str, shape))}], with pixels in [0, 1]; "
                f"got {x.dtype} of shape {x.shape}."
            )
        return x

    @jit
    def apply_fn(params: PyTree, x: jax.Array) -> jax.Array:
        return infer(params, state, checked(x))

    bounds = facts["bounds"] and tuple(facts["bounds"])
    model = Trained(
        apply_fn, params, tuple(facts["classes"]), shape, facts["preprocessing"], bounds, task=run.task, text=text
    )
    if network.draw is None:
        return model
    draw = factored(network.draw)

    @jit
    def keyed(params: PyTree, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        if key is None:
            raise ValueError(
                "The model is random, so its apply_fn takes a key. Pass stochastic=True to an attack, which would "
                "misjudge it by a single draw. For the logits of one fixed draw, call the model itself."
            )
        return draw(params, state, checked(x), key)

    return dataclasses.replace(model, apply_fn=keyed, one_draw=apply_fn)


def fixed_grid(rk4_steps: int | None) -> dict[str, Any] | None:
    return None if rk4_steps is None else {"solver": "rk4", "steps": rk4_steps}
