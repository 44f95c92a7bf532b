"""The start-up cache is private and bounded, and does no harm when it is damaged or cannot be written."""

import os

import jax
import numpy as np
import pytest

from harness.common import cpus, user_cache
from harness.runtime import program_cache

KEY = user_cache.key("a")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(user_cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_missing_until_it_is_written_again(damage, folder):
    user_cache.write(KEY, b"data")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert user_cache.read(KEY) is None
    user_cache.write(KEY, b"data")
    assert user_cache.read(KEY) == b"data"


def test_what_others_can_write_is_not_read(folder, monkeypatch):
    user_cache.write(KEY, b"data")
    for path in (folder, *folder.iterdir()):
        mode = path.stat().st_mode
        assert not mode & 0o077
        path.chmod(mode | 0o020)
        assert user_cache.read(KEY) is None
        path.chmod(mode)
    assert user_cache.read(KEY) == b"data"
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert user_cache.read(KEY) is None


@pytest.mark.parametrize("name", ["", "relative", "{}/file", "{}/file/below"])
def test_without_a_folder_nothing_is_kept(name, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(user_cache.FOLDER_VARIABLE, name.format(tmp_path))
    user_cache.write(KEY, b"data")
    assert user_cache.read(KEY) is None
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_usual_folder_is_never_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.delenv(user_cache.FOLDER_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert user_cache.folder() == tmp_path / ".cache/harness/startup"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert user_cache.folder() == tmp_path / "harness/startup"


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(user_cache, "MOST_BYTES", 3500)
    keys = [user_cache.key(number) for number in range(5)]
    (user_cache.folder() / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate(keys[:3]):
        user_cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.entry", (age, age))
    user_cache.read(keys[0])
    user_cache.write(keys[3], bytes(1000))
    user_cache.write(keys[4], bytes(4000))
    assert [bool(user_cache.read(key)) for key in keys] == [True, False, True, True, False]
    assert (folder / "notes.txt").exists()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's programs are kept")
def test_a_program_is_compiled_again_only_if_it_or_the_machine_differs(kept_programs, monkeypatch):
    compiled, compile = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compiled.append(self) or compile(self))
    x, y = np.arange(3.0, dtype=np.float32), np.ones(3, np.float32)

    def run(function, x=x):
        before = len(compiled)
        return program_cache.jit(function)(x, y).tolist(), len(compiled) - before

    assert run(lambda x, y: 2 * x) == ([0, 2, 4], 1)
    assert run(lambda x, y: 2 * x, x + 1) == ([2, 4, 6], 0)
    assert run(lambda x, y: 2 * y) == ([2, 2, 2], 1)
    assert run(lambda x, y: 3 * x) == ([0, 3, 6], 1)
    assert run(lambda x, y: 2 * x, x[:2]) == ([0, 2], 1)
    monkeypatch.setattr(cpus, "model", lambda: "another")
    assert run(lambda x, y: 2 * x) == ([0, 2, 4], 1)
    monkeypatch.setattr(user_cache, "read", lambda _: b"no program")
    assert run(lambda x, y: 2 * x) == ([0, 2, 4], 1)


def test_nothing_is_stored_while_jaxs_own_cache_is_on():
    assert jax.config.jax_compilation_cache_dir
    assert program_cache.jit(lambda x: x + 1)(np.zeros(1)) == 1
    assert not list(user_cache.folder().iterdir())
