import dataclasses
import functools
import http.server
import json
import shutil
import threading
import typing
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from harness import spec_file
from harness.data import files, pinned, tasks, texts, windows
from harness.errors import InputError
from harness.models.tokenizer import Tokenizer
from harness.spec import PINNED_TEXTS, TaskName


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n日本語\r\n".encode())
    assert files.read(tmp_path / "a.txt") == "café\n日本語\n"
    rows = [
        {"text": "one\u2028line"},
        {"text": " "},
        {"text": None},
        {"messages": [{"role": "user", "content": c} for c in "ab"]},
    ]
    (tmp_path / "a.JSONL").write_bytes(
        ("\ufeff" + "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in rows)).encode()
    )
    assert files.read(tmp_path / "a.JSONL") == "one\u2028line\n\na\nb"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "café".encode("latin-1"), "UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', 'line 1 needs a "text"'),
        ("a.parquet", b"PAR1", "Save it as"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        files.read(tmp_path / name)


@given(st.integers(2, 200), st.integers(1, 100), st.integers(1, 100))
def test_calibration_and_search_never_share_a_window(total, calibration, search):
    first, second = windows.split(np.arange(total)[:, None], calibration, search)
    assert len(first) and len(second)
    assert len({*first.flat, *second.flat}) == len(first) + len(second) == min(total, calibration + search)


def load(workspace, llama, spec_path, **paths):
    spec = spec_file.load(Path(spec_path), [f"--config.data.{role}={path}" for role, path in paths.items()])
    options = {
        "model": "m",
        "vocabulary": tiny.VOCABULARY,
        "tokenizer": Tokenizer(llama),
        "load_writer": pytest.fail,
        "can_write": False,
    }
    return texts.Library(spec=spec, workspace=workspace, **options).texts()


def test_evaluation_windows_are_evenly_spaced_and_kept_from_calibration(workspace, llama, spec_path, tmp_path):
    text = tiny.text(1200)
    (tmp_path / "held.txt").write_text(text)
    (tmp_path / "shifted.txt").write_text("when was " + text)
    chosen = load(workspace, llama, spec_path, calibration=tmp_path / "shifted.txt", evaluation=tmp_path / "held.txt")
    tokens = Tokenizer(llama).encode(text)
    starts = [i * (len(tokens) // 64) // 4 * 64 for i in range(4)]
    assert chosen.evaluation.windows.tolist() == [tokens[start : start + 64] for start in starts]
    for window in [*chosen.calibration.windows, *chosen.search.windows]:
        assert not any(
            window[i : i + 32].tobytes() in held.tobytes() for held in chosen.evaluation.windows for i in range(33)
        )
    assert "overlap held-out text" in chosen.notes[-2]
    assert "too large to write text" in chosen.notes[-1]


def test_three_short_lines_are_packed_and_counted(workspace, llama, spec_path, tmp_path):
    lines = "it was in the\nand that is\nfor as with a\n"
    (tmp_path / "short.txt").write_text(lines)
    chosen, half = (
        load(workspace, llama, spec_path, calibration=tmp_path / "short.txt"),
        len(Tokenizer(llama).encode(lines)) // 2,
    )
    assert chosen.calibration.windows.shape == chosen.search.windows.shape == (1, half)
    assert f"only {half} of the 512 tokens" in chosen.notes[0]


@pytest.fixture
def data(monkeypatch, tmp_path):
    return made_up.pin(monkeypatch, tmp_path / "data")


def test_a_pinned_text_gives_the_tokens_of_its_file(workspace, llama, spec_path, data):
    named = load(workspace, llama, spec_path, calibration="wikitext2-valid", evaluation="wikitext2-test")
    shutil.rmtree(workspace.root / "entries" / "texts")
    given = load(workspace, llama, spec_path, calibration=data / "wiki.valid.raw", evaluation=data / "wiki.test.raw")
    assert (named.search.name, named.evaluation.name) == ("wikitext2-valid", "wikitext2-test")
    assert named.evaluation.sha256 == pinned.CATALOGUE["wikitext2-test"].sha256
    for role in ("calibration", "search", "evaluation"):
        np.testing.assert_array_equal(getattr(named, role).windows, getattr(given, role).windows)


def test_the_spec_knows_every_pinned_text_and_task():
    assert (set(PINNED_TEXTS), set(typing.get_args(TaskName))) == (set(pinned.TEXTS), set(tasks.TASKS))


def test_a_wrong_file_in_the_data_folder_is_refused(data):
    (data / "piqa_valid-labels.lst").write_text("1\n")
    with pytest.raises(InputError, match=r"piqa_valid-labels\.lst is not the pinned file"):
        tasks.load("piqa")


def test_a_download_is_verified_and_made_once(data, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HARNESS_DATA")
        for name in ("lambada", "piqa", "arc_easy"):
            pin = pinned.CATALOGUE[name]
            address = f"http://127.0.0.1:{server.server_port}/{pin.file}"
            monkeypatch.setitem(pinned.CATALOGUE, name, dataclasses.replace(pin, address=address))
        (data / "piqa_valid.jsonl").write_text("<html>Please log in</html>")
        (data / "arc_easy_test.jsonl").unlink()
        for name, cause in (("piqa", "another SHA-256"), ("arc_easy", "not found")):
            with pytest.raises(pinned.UnavailableError, match=f"{cause}.*HARNESS_DATA"):
                pinned.fetch(name)
        pinned.fetch("lambada").write_text("damaged")
        cached = pinned.fetch("lambada")
        server.shutdown()
    assert pinned.fetch("lambada").read_bytes() == (data / "lambada_test.jsonl").read_bytes()
    assert [path for path in (data / "cache").rglob("*") if path.is_file()] == [cached]


def test_items_have_the_standard_prompts_in_a_shuffled_order(data):
    arc, piqa, lambada = ({item.number: item for item in tasks.load(task)} for task in tasks.TASKS)
    assert list(arc) != sorted(arc) == list(range(6))
    assert arc[1].context == f"Question: {tiny.text(6, seed=[1])}\nAnswer:"
    assert [(len(arc[n].choices), arc[n].right) for n in range(3)] == [(4, 0), (3, 1), (4, 2)]
    assert (piqa[3].choices[1], piqa[3].right) == (tiny.text(5, seed=[3, 2]), 1)
    assert f"{lambada[2].context} {lambada[2].choices[0]}" == tiny.text(20, seed=[2])
