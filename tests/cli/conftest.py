import pytest


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROBUSTLR_TRACEBACK", raising=False)
    monkeypatch.setattr("robustlr.cli._main.retain_freed_memory", lambda: None)
