"""Saves pytrees with Orbax, and restores them although their shapes have changed."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from robustlr._sharding import sharding_of
from robustlr._tree import PyTree, by_layer, is_array, is_key, layer_axes, named_leaves, replace_leaves, stored_leaves
from robustlr.runtime import as_path, hosts, in_bucket, is_taken, local_copy, upload
from robustlr.weights import apart, factors_in, layout_of

FORMAT_VERSION = 1
# Orbax takes a path for a glob pattern, and TensorStore takes a backslash for a slash and needs valid Unicode.
_MISREAD = re.compile(r"[\[\]*?\\\ud800-\udfff]")


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are missing or cannot be read."""


class Checkpoint(NamedTuple):
    path: Path
    arrays: dict[str, np.ndarray]
    layouts: dict[str, dict[str, Any]]
    notes: dict[str, Any]
    joined: Sequence[str] = ()  # The paths of the arrays that held all layers of a stack.


def later_version(found: Any, known: int, path: Path) -> ValueError:
    return ValueError(f"{str(path)!r} has format version {found}; this release reads {known}. Upgrade robustlr.")


def check_version(found: Any, known: int, path: Path) -> None:
    if found != known:
        raise later_version(found, known, path)


def save(path: str | os.PathLike[str], tree: PyTree, *, notes: dict[str, Any] | None = None) -> None:
    """Writes a pytree of arrays, such as factorised parameters or an NNX state, to a new folder.

    The folder appears whole or not at all. It is an Orbax checkpoint with one array for each leaf's path.
    Arrays that are split over a mesh are gathered one by one, in the host's memory. Every process must make the call.

    Args:
        path: The folder. It must not exist.
        tree: The arrays. Their structure is not stored: `restore` takes it from a template.
        notes: Plain JSON data to keep beside them.

    Examples:
        >>> from robustlr import training
        >>> training.save("saved", {"w": jnp.ones(2)})
        >>> training.restore("saved", {"w": jnp.zeros(2)})["w"].tolist()
        [1.0, 1.0]
    """
    folder = as_path(path)
    if hosts.decided(lambda: is_taken(folder)):
        raise ValueError(f"path must be a new folder, but {str(path)!r} exists. Choose another, or remove it.")
    arrays = by_layer({name: hosts.whole(x) for name, x in stored_leaves(tree).items()})
    for name, array in arrays.items():
        if array.dtype.kind in "OUSMm" or not array.size:
            raise ValueError(
                f"tree must hold numbers, but {name!r} is {array.dtype} of shape {array.shape}. Put it in notes."
            )
    # Orbax reads dots and slashes in keys as nesting, so arrays are numbered and their names kept apart.
    manifest = {
        "format_version": FORMAT_VERSION,
        "names": list(arrays),
        "layouts": _layouts(_shapes(tree)),
        "joined": list(filter(layer_axes, stored_leaves(tree))),
        "notes": notes or {},
        "sha256": _checksum(arrays.values()),
    }
    numbered = {str(number): array for number, array in enumerate(arrays.values())}
    parts = ocp.args.Composite(arrays=ocp.args.StandardSave(numbered), manifest=ocp.args.JsonSave(manifest))
    hosts.on_first(lambda: _send(folder, parts) if in_bucket(folder) else _write(folder, parts))


def _send(folder: Path, parts: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write(local := Path(scratch, folder.name), parts)
        upload(local, folder)


def _write(folder: Path, parts: Any) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _written_through(folder.resolve()) as place, _checkpointer() as checkpointer:
            checkpointer.save(place, parts)
    except (OSError, ValueError) as error:  # TensorStore raises the second, with a page of text.
        codes = [error.errno] if isinstance(error, OSError) else re.findall(r"os_error_code='(\d+)'", str(error))
        if not any(codes):
            raise
        raise OSError(f"Cannot write {str(folder)!r}: {os.strerror(int(codes[0] or 0))}.") from error


@contextlib.contextmanager
def _written_through(folder: Path) -> Iterator[Path]:
    """Where Orbax is to write: `folder`, or a temporary one that then takes its place."""
    if not _MISREAD.search(folder.as_posix()):
        yield folder
        return
    with _stand_in() as place:
        yield place
        unfinished = folder.with_name(f"{folder.name}.orbax-checkpoint-tmp")
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.move(place, unfinished)
        unfinished.rename(folder)


@contextlib.contextmanager
def _read_through(folder: Path) -> Iterator[Path]:
    """Where Orbax is to read: `folder`, or a temporary copy."""
    unmerged = folder / "arrays/ocdbt.process_0"
    lacks_index = unmerged.is_dir() and not (folder / "arrays/manifest.ocdbt").exists()
    if not folder.is_dir() or not (lacks_index or _MISREAD.search(folder.as_posix())):
        yield folder
        return
    with _stand_in() as place:
        shutil.copytree(folder, place)
        if lacks_index:  # As Orbax leaves it under a path with brackets. The one process's own index is complete.
            shutil.copytree(unmerged, place / "arrays", dirs_exist_ok=True)
        yield place


@contextlib.contextmanager
def _stand_in() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        if _MISREAD.search((place := Path(scratch).resolve() / "checkpoint").as_posix()):
            raise ValueError(f"Orbax cannot work in {scratch!r}. Set TMPDIR to a path without [ ] * ? or a backslash.")
        yield place


def _checksum(arrays: Iterable[np.ndarray]) -> str:
    """Orbax has none for an array's contents, so a flipped bit could come back as a weight."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _checkpointer() -> ocp.Checkpointer:
    """One that works in this process alone, as every process holds whole arrays."""
    own = jax.process_index()
    alone: dict[str, Any] = {"multiprocessing_options": ocp.options.MultiprocessingOptions(own, {own})}
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays, manifest = ocp.StandardCheckpointHandler(**alone), ocp.JsonCheckpointHandler(**alone)
    for kind in (ocp.args.StandardSave, ocp.args.StandardRestore):
        registry.add("arrays", kind, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add("manifest", kind, manifest)
    options = ocp.CompositeOptions(**alone)
    return ocp.Checkpointer(
        ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry), **alone
    )


def restore(path: str | os.PathLike[str], like: PyTree) -> PyTree:
    """Reads what `save` wrote, in the types that were saved. Leaves too wide for JAX come back as NumPy arrays.

    Args:
        path: The folder.
        like: A tree with the same structure, of arrays or shapes. Ranks come from the checkpoint, so a
            model that was factorised at any rank will do for one that was trained and compacted.
            Each array gets the sharding of its leaf, on whatever mesh it was saved from.

    Examples:
        >>> from robustlr import training
        >>> training.save("weights", [jnp.arange(3)])
        >>> training.restore("weights", [jax.ShapeDtypeStruct((3,), "int32")])[0].tolist()
        [0, 1, 2]
    """
    return fill(like, read(path), sharded=True)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    with local_copy(as_path(path)) as copy, _read_through(copy.resolve()) as folder:  # A failed copy is no damage.
        return _read(folder, as_path(path))


def _read(folder: Path, path: Path) -> Checkpoint:
    try:
        with _checkpointer() as checkpointer:
            manifest = checkpointer.restore(folder, ocp.args.Composite(manifest=ocp.args.JsonRestore()))["manifest"]
            if manifest["format_version"] == FORMAT_VERSION:
                numbered = checkpointer.restore(folder, ocp.args.Composite(arrays=ocp.args.StandardRestore()))["arrays"]
                arrays = {name: numbered[str(n)] for n, name in enumerate(manifest["names"])}
                if "sha256" in manifest and manifest["sha256"] != _checksum(arrays.values()):
                    raise ValueError("The arrays do not have their checksum.")
                return Checkpoint(path, arrays, manifest["layouts"], manifest["notes"], manifest.get("joined", ()))
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        raise DamagedCheckpointError(
            f"The checkpoint {str(path)!r} is missing or damaged ({type(error).__name__}). If it is a run's model, the "
            "command that made the run rebuilds it."
        ) from error
    raise later_version(manifest["format_version"], FORMAT_VERSION, path)


def fill(like: PyTree, checkpoint: Checkpoint, *, sharded: bool = False) -> PyTree:
    """`like` with each leaf replaced by the array of its name. With `sharded`, it takes the leaf's sharding."""
    like = _shapes(like)
    leaves, arrays, layouts = named_leaves(like), checkpoint.arrays, _layouts(like)

    def mismatch(what: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(checkpoint.path)!r} does not match the template: {what}. "
            "Build the same model, with the same kernels factorised."
        )

    if different := sorted(set(leaves) ^ set(arrays)):
        raise mismatch(f"only the {'template' if different[0] in leaves else 'checkpoint'} has {different[0]!r}")
    for name, layout in layouts.items():
        if checkpoint.layouts.get(name, layout) != layout:
            raise mismatch(f"its kernel {name!r} has another shape or order of axes")
    values = {
        name: jax.random.wrap_key_data(jnp.asarray(arrays[name]), dtype=leaf.dtype) if is_key(leaf) else arrays[name]
        for name, leaf in leaves.items()
    }
    for name, value in values.items():
        # Ranks decide the shapes of factors, and of their moments inside `dlrt`'s state.
        ranked = name.rpartition("/")[0] in layouts or "inner_state" in name.split("/")
        if not ranked and value.shape != (shape := getattr(leaves[name], "shape", ())):
            raise mismatch(f"its {name!r} has the shape {value.shape}, not {shape}")
    # Layers that were saved apart, as `compact` leaves them, come back so unless they fit the template as it is.
    if any(value.shape != getattr(leaves[name], "shape", ()) for name, value in values.items()):
        like = apart(like, but=set(checkpoint.joined))
    filled = stored_leaves(replace_leaves(like, values))
    shardings = {name: sharding_of(leaf) for name, leaf in stored_leaves(like).items() if sharded}
    return replace_leaves(like, {name: _as_stored(value, shardings.get(name)) for name, value in filled.items()})


def _shapes(tree: PyTree) -> PyTree:
    """The same tree, with shapes in place of arrays that have axes of layers, which would be costly to slice."""
    joined = {name: x for name, x in stored_leaves(tree).items() if layer_axes(name) and is_array(x)}
    return replace_leaves(
        tree, {n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)) for n, x in joined.items()}
    )


def _as_stored(array: Any, sharding: jax.NamedSharding | None) -> np.ndarray | jax.Array:
    """On its devices, unless JAX would narrow it there."""
    if not is_key(array) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return hosts.placed(array, sharding) if sharding else jax.device_put(array)


def _layouts(tree: PyTree) -> dict[str, dict[str, Any]]:
    """How each factorised kernel's axes are arranged, as JSON reads it back."""
    whole = {name: w for name, w in factors_in(tree).items() if len(jax.tree.leaves(w)) == 3}  # A mask empties some.
    return json.loads(json.dumps({name: dataclasses.asdict(layout_of(w)) for name, w in whole.items()}))


def save_model(path: Path, params: PyTree, model_state: PyTree) -> None:
    save(path, {"params": params, "state": model_state})


def restore_model(path: Path, params: PyTree, model_state: PyTree) -> tuple[PyTree, PyTree]:
    """What `save_model` wrote, given a model like it at any ranks."""
    stored = fill({"params": params, "state": model_state}, read(path))
    return stored["params"], stored["state"]
