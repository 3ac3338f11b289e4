"""The model that a finished run leaves behind."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from robustlr._tree import PyTree
from robustlr.models._zoo import pretrained_input_shape
from robustlr.training import _network, _storage
from robustlr.training._folder import RunFolder
from robustlr.weights._factored import factored
from robustlr.weights._factorize import initialize


@dataclasses.dataclass(frozen=True)
class Trained:
    """A finished run's model. Calling it on a batch gives the logits.

    Attributes:
        apply_fn: `apply_fn(params, x)`, compiled and in inference mode, as the attacks take it. Pixels are
            floats in [0, 1], channels last.
        params: The compact parameters.
        classes: The name of each logit.
        input_shape: The shape of one example.
    """

    apply_fn: Callable[[PyTree, jax.Array], jax.Array]
    params: PyTree
    classes: tuple[str, ...]
    input_shape: tuple[int, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.apply_fn(self.params, x)


def save_model(path: Path, params: PyTree, model_state: PyTree) -> None:
    _storage.save(path, {"params": params, "state": model_state})


def restore_model(path: Path, params: PyTree, model_state: PyTree) -> tuple[PyTree, PyTree]:
    """What `save_model` wrote, given a model like it at any ranks."""
    stored = _storage.restore(path, {"params": params, "state": model_state})
    return stored["params"], stored["state"]


def load(run: str | os.PathLike[str], *, rk4_steps: int | None = None) -> Trained:
    """The model of a finished run. It needs neither the data nor the pretrained weights.

    A run of `--model package.module:function` imports and calls that function. `rk4_steps` replaces a neural
    ODE's solver by that many steps of RK4, so that an attack can see past a solver that masks gradients.
    """
    folder = RunFolder(run)
    description = folder.read_json("run.json")
    if (adapter := folder.path / "adapter").exists():
        raise ValueError(f"{str(run)!r} holds a text model. Use robustlr.models.load_adapter({str(adapter)!r}).")
    if description is None or not folder.model.exists():
        raise ValueError(f"{str(run)!r} is not a finished run. Run the command that made it to the end.")
    config, facts = description["config"], description["data"]
    solver = _network.solver_options(config) if rk4_steps is None else {"solver": "rk4", "steps": rk4_steps}
    network, params, state = rebuild(folder, description, solver)
    infer, shape = factored(network.infer), tuple(facts["input_shape"])

    @jax.jit
    def apply_fn(params: PyTree, x: jax.Array) -> jax.Array:
        if x.shape[1:] != shape or x.dtype.kind in "biu":
            raise ValueError(
                f"x must be floats of shape [batch, {', '.join(map(str, shape))}], with pixels in [0, 1]; "
                f"got {x.dtype} of shape {x.shape}."
            )
        return infer(params, state, x)

    return Trained(apply_fn, params, tuple(facts["classes"]), shape)


def rebuild(
    folder: RunFolder, description: dict[str, Any], solver: dict[str, Any]
) -> tuple[_network.Network, PyTree, PyTree]:
    """A finished run's network with random weights, and its stored parameters and state."""
    checkpoint, key = _storage.read(folder.model), jax.random.key(0)
    name, config, facts = description["architecture"], description["config"], description["data"]
    shape = tuple(facts["input_shape"])
    built_for = shape if name == config["model"] else pretrained_input_shape(name, shape)
    network = _network.build(key, name, built_for, len(facts["classes"]), solver=solver, width=config.get("width"))

    def template() -> PyTree:
        if not checkpoint.layouts:
            return network.params
        model = network.infer, network.params, network.state, jax.ShapeDtypeStruct((1, *shape), "float32")
        return initialize(
            key, *model, rank=lambda _: 1, where=lambda layer: f"params/{layer.path}" in checkpoint.layouts
        )

    stored = _storage.fill({"params": jax.eval_shape(template), "state": network.state}, checkpoint)
    return network, stored["params"], stored["state"]
