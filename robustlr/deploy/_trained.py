"""The model that a finished run leaves behind."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax

from robustlr._tree import PyTree
from robustlr.models import Network, build, model_key, pretrained_input_shape
from robustlr.options import MODEL_OPTIONS, SolverOptions
from robustlr.runtime import as_path
from robustlr.store import RunFolder, checkpoints, export_file
from robustlr.tasks import Task, task_of
from robustlr.weights import factored, initialize


@dataclasses.dataclass(frozen=True)
class Trained:
    """A finished run's model. Calling it on a batch gives the logits or, for regression, the values `[batch, 1]`.

    Attributes:
        apply_fn: `apply_fn(params, x)`, compiled and in inference mode, as the attacks take it. Pixels are
            floats in [0, 1], channels last. A `stochastic` model's takes a key too.
        params: The compact parameters.
        classes: The name of each logit; none for regression.
        input_shape: The shape of one example.
        preprocessing: How `predict` turns a picture or a table's row into an input. None if it takes only arrays.
        bounds: (0, 1) if its inputs are pixels, and else None.
        one_draw: For a random model, `one_draw(params, x)` has the same noise in every call. Calling the model uses it.
        task: What the outputs mean. By default they are the logits of `classes`.
    """

    apply_fn: Callable[..., jax.Array]
    params: PyTree
    classes: tuple[str, ...]
    input_shape: tuple[int, ...]
    preprocessing: dict[str, Any] | None = None
    bounds: tuple[float, float] | None = None
    one_draw: Callable[[PyTree, jax.Array], jax.Array] | None = None
    task: Task | None = None

    @property
    def stochastic(self) -> bool:
        """Whether the model draws noise in inference mode. Pass it on to the attacks."""
        return self.one_draw is not None

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.one_draw or self.apply_fn)(self.params, x)


def load(run: str | os.PathLike[str], *, rk4_steps: int | None = None) -> Trained:
    """The model of a finished run, or of its export's safetensors. It needs neither data nor pretrained weights.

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
        description, arrays = export_file.read(file)
        network = _network_of(description, solver)
        params, state = export_file.fill(network, tuple(description["data"]["input_shape"]), arrays)
    else:
        description, network, params, state = open_run(run, solver)
    facts = description["data"]
    infer, shape = factored(network.infer), tuple(facts["input_shape"])

    def checked(x: jax.Array) -> jax.Array:
        if x.shape[1:] != shape or x.dtype.kind in "biu":
            raise ValueError(
                f"x must be floats of shape [batch, {', '.join(map(str, shape))}], with pixels in [0, 1]; "
                f"got {x.dtype} of shape {x.shape}."
            )
        return x

    @jax.jit
    def apply_fn(params: PyTree, x: jax.Array) -> jax.Array:
        return infer(params, state, checked(x))

    bounds = facts["bounds"] and tuple(facts["bounds"])
    model = Trained(
        apply_fn, params, tuple(facts["classes"]), shape, facts["preprocessing"], bounds, task=task_of(facts)
    )
    if network.draw is None:
        return model
    draw = factored(network.draw)

    @jax.jit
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


def open_run(
    run: str | os.PathLike[str], solver: dict[str, Any] | None = None
) -> tuple[dict[str, Any], Network, PyTree, PyTree]:
    """A finished run's run.json, its network with random weights, and its stored parameters and state."""
    folder = RunFolder(run)
    description = folder.read_json("run.json")
    if (adapter := folder.path / "adapter").exists():
        raise ValueError(f"{str(run)!r} holds a text model. Use robustlr.models.load_adapter({str(adapter)!r}).")
    if description is None or not folder.model.exists():
        raise ValueError(f"{str(run)!r} is not a finished run. Run the command that made it to the end.")
    description["config"] = dict.fromkeys(MODEL_OPTIONS) | description["config"]  # `federate` has only the first.
    checkpoint, network = checkpoints.read(folder.model), _network_of(description, solver)

    def template() -> PyTree:
        if not checkpoint.layouts:
            return network.params
        example = jax.ShapeDtypeStruct((1, *description["data"]["input_shape"]), "float32")
        model = jax.random.key(0), network.infer, network.params, network.state, example
        return initialize(*model, rank=lambda _: 1, where=lambda layer: f"params/{layer.path}" in checkpoint.layouts)

    stored = checkpoints.fill({"params": jax.eval_shape(template), "state": network.state}, checkpoint)
    return description, network, stored["params"], stored["state"]


def _network_of(description: dict[str, Any], solver: dict[str, Any] | None) -> Network:
    name, config, facts = description["architecture"], description["config"], description["data"]
    shape = tuple(facts["input_shape"])
    shape = shape if name == config["model"] else pretrained_input_shape(name, shape)
    if solver is None:
        solver = SolverOptions.among(config).solver_arguments()
    key, task = model_key(description["model_seed"]), task_of(facts)
    return build(key, name, shape, task.outputs, solver=solver, width=config["width"]).followed_by(task.last_layer)
