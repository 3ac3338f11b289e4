import jax
import pytest

from robustlr.cli import main
from robustlr.runtime import _compilation_cache, use_compilation_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr("robustlr.cli._main.retain_freed_memory", lambda: None)
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "robustlr/compiled"
    jax.config.update("jax_compilation_cache_dir", before)


def test_the_command_uses_the_cache_folder_but_not_under_a_budget(folder):
    assert main(["train", "--epochs", "0", "--epsilon", "1"]) == 2 and jax.config.jax_compilation_cache_dir is None
    assert main(["train", "--epochs", "0"]) == 2 and jax.config.jax_compilation_cache_dir == str(folder)


def test_the_user_s_own_place_stays(folder, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    use_compilation_cache()
    assert jax.config.jax_compilation_cache_dir == str(tmp_path) and not folder.exists()


def test_a_folder_that_cannot_be_made_means_no_cache(folder):
    folder.parent.write_text("")
    use_compilation_cache()
    assert jax.config.jax_compilation_cache_dir is None


def test_a_full_cache_is_emptied_of_programs_only(folder, monkeypatch):
    folder.mkdir(parents=True)
    (folder / "jit_step-0-cache").write_bytes(bytes(11)), (folder / "notes").write_text("")
    monkeypatch.setattr(_compilation_cache, "_LARGEST", 10)
    use_compilation_cache()
    assert [path.name for path in folder.iterdir()] == ["notes"]
