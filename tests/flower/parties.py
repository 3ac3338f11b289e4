"""A coordinator and its sites as threads of the tests' process, on a real link."""

import contextlib
import functools
import time
from concurrent.futures import Future
from threading import Thread

import numpy as np
from flax import nnx

from experiments.federation.parties import free_address
from robustlr import data, flower
from tests.text import checkpoint, reviews, write_rows

NAMES = "north", "south"
MODEL = f"{__name__}:tiny"


class Tiny(nnx.Module):
    def __init__(self, classes, rngs):
        self.first, self.middle = nnx.Conv(1, 6, (3, 3), 2, rngs=rngs), nnx.Linear(96, 24, rngs=rngs)
        self.head = nnx.Linear(24, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.middle(nnx.tanh(self.first(x)).reshape(len(x), -1))))


def tiny(key, input_shape, classes):
    return Tiny(classes, nnx.Rngs(key))


def pictures(root):
    """The options of a run on digits. The first site's folder has the public rows too."""
    digits = data.load("digits", validation=0)
    parts = {"north/train": digits.train.take(slice(200)), "south/train": digits.train.take(slice(200, 330))}
    for name, split in (parts | {"north/test": digits.test.take(slice(100))}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(root / f"{name}.npz", x=split.x, y=split.y)
    return {"model": MODEL, "rounds": 3, "local_steps": 2, "batch_size": 32, "learning_rate": 0.5}


def texts(root):
    write_rows(root / "north", train=reviews(60), test=reviews(20, seed=2))
    write_rows(root / "south", train=reviews(45, seed=1))
    return {"model": str(checkpoint(root / "bert")), "rounds": 3, "local_steps": 2, "batch_size": 16, "max_tokens": 8}


def in_thread(fn, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(fn(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def until(done, *futures):
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline
        for future in futures:
            with contextlib.suppress(TimeoutError):
                future.result(0)
        time.sleep(0.02)


def coordinator_config(root, options):
    return flower.CoordinateConfig(**{"sites": NAMES, "data": root / "north"} | options)


def coordinator(root, options, **link):
    """Its report to come, once the invitations are written."""
    config, link = coordinator_config(root, options), {"address": free_address()} | link
    report = in_thread(flower.coordinate, config, root / "run", **link)
    until((root / "run-invitations" / f"{config.sites[-1]}.invitation").exists, report)
    return report


def site_config(root, name, options, **changes):
    own = {"invitation": root / "run-invitations" / f"{name}.invitation", "data": root / name}
    own |= (
        {"no_privacy": True} if "epsilon" not in changes else {"ledger": root / f"{name}-ledger", "accountant": "rdp"}
    )
    return flower.SiteConfig(**own | {"model": options["model"]} | changes)


def join(root, name, options, **changes):
    return in_thread(functools.partial(flower.site, site_config(root, name, options, **changes)))
