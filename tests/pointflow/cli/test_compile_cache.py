import os
from types import SimpleNamespace

import jax
import pytest

from hk_ode_pointflow import cli
from hk_ode_pointflow.cli import compile_cache

FOLDER, LIMIT = "jax_compilation_cache_dir", "jax_compilation_cache_max_size"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Stands in for JAX's settings in a new process, whose user's caches are in `tmp_path`."""
    values = {FOLDER: None, "jax_enable_compilation_cache": True}
    assert {*values, *compile_cache._SETTINGS} <= jax.config.values.keys()
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(compile_cache, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    return values


@pytest.mark.parametrize("command", ["sample nowhere --out none", "train --steps 0"])
def test_commands_get_a_bounded_private_cache(command, settings, tmp_path):
    cli.main(command.split())
    assert settings[FOLDER] == str(tmp_path / "hk_ode") and settings[LIMIT] > 0
    assert (tmp_path / "hk_ode").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("own", [{FOLDER: "mine"}, {"jax_enable_compilation_cache": False}])
def test_a_users_own_choice_stands(own, settings, tmp_path):
    settings |= own
    before = dict(settings)
    compile_cache.keep_compiled_programs()
    assert settings == before and not any(tmp_path.iterdir())


def test_a_users_own_limit_stands(settings):
    os.environ[LIMIT.upper()] = "5"
    compile_cache.keep_compiled_programs()
    assert settings[FOLDER] and LIMIT not in settings


def test_a_folder_that_cannot_be_written_is_done_without(settings, tmp_path):
    (tmp_path / "hk_ode").touch()
    compile_cache.keep_compiled_programs()
    assert settings[FOLDER] is None


def test_an_entry_that_was_cut_short_is_removed(settings, tmp_path):
    (folder := tmp_path / "hk_ode").mkdir()
    for name in ("whole-cache", "whole-atime", "short-cache"):
        (folder / name).touch()
    compile_cache.keep_compiled_programs()
    assert {entry.name for entry in folder.iterdir()} == {"whole-cache", "whole-atime"}
