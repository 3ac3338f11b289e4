import ast
import re
import sys

from tests.helpers import ROOT, run


def test_the_core_loads_no_flax_orbax_or_readers():
    loaded = run([sys.executable, "-c", "import robustlr, sys; print(*sys.modules)"]).stdout.split()
    heavy = {"flax", "orbax", "tensorflow_datasets", "sklearn", "matplotlib", "diffrax"}
    assert not heavy & {m.split(".")[0] for m in loaded}


def test_no_package_imports_a_private_module_of_another():
    for path in [*(ROOT / "robustlr").rglob("*.py"), *(ROOT / "experiments").rglob("*.py")]:
        own = ".".join(path.relative_to(ROOT).parts[:2])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not f"{node.module}.".startswith(f"{own}."):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                assert not [name for name in names if re.match(r"robustlr\.\w+.*\._", name)], path
