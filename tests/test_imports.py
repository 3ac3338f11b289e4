import ast
import sys

from tests.helpers import ROOT, run

LEVELS = [
    "_tree",
    "_checks",
    "_linalg",
    "linalg",
    "weights",
    "ode",
    "privacy",
    "attacks",
    "regularizers",
    "optim",
    "objectives",
    "multiindex",
    "federated",
    "data",
    "models",
    "training",
    "cli",
]


def test_the_core_loads_no_flax_orbax_or_readers():
    loaded = run([sys.executable, "-c", "import robustlr, sys; print(*sys.modules)"]).stdout.split()
    heavy = {"flax", "orbax", "tensorflow_datasets", "sklearn", "matplotlib", "diffrax"}
    assert not heavy & {m.split(".")[0] for m in loaded}


def test_imports_point_down_the_layers():
    for path in (ROOT / "robustlr").rglob("*.py"):
        own = path.relative_to(ROOT / "robustlr").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if own in LEVELS and isinstance(node, ast.ImportFrom) and node.module.startswith("robustlr"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert max(map(LEVELS.index, used)) <= LEVELS.index(own), path
