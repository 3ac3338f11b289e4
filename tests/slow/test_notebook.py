"""The notebook runs from top to bottom, and its model ends small and robust."""

import json
import os

import pytest

from tests.helpers import ROOT
from tests.manual import NOTEBOOK

pytestmark = pytest.mark.slow
RESULTS = "import json; print(json.dumps([before, after, answers.tolist(), plain_answers.tolist()]))"


def test_the_notebook_makes_a_dense_model_small_and_robust(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(RESULTS))
    # With no folders of installed kernels, the kernel is this interpreter. It listens on loopback only.
    kernel = AsyncKernelManager(ip="127.0.0.1", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    nbclient.NotebookClient(notebook, km=kernel, timeout=600).execute(cwd=tmp_path, cleanup_kc=True)
    before, after, answers, plain_answers = json.loads("".join(output.text for output in notebook.cells[-1].outputs))

    assert before["clean"] > 0.95 and after["clean"] > 0.95
    assert after["parameters"] <= 0.2 * before["parameters"]
    assert after["robust"] > max(0.7, before["robust"] + 0.15)
    assert answers == plain_answers
