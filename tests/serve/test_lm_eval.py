"""`harness score` against lm-eval's own `hf` model on the dequantized export. It needs the extra `lm-eval`."""

import json
import sys

import numpy as np
import pytest
import tiny

from harness import cli

TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_text": "short", "doc_to_choice": "ends", "doc_to_target": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "long",
        "doc_to_target": "short",
        "generation_kwargs": {"until": ["a", "e"], "max_gen_toks": 12, "do_sample": False},
    },
}


def write_tasks(folder):
    rows = [
        {"short": tiny.text(6, i), "long": tiny.text(40 * i + 9, i), "ends": ["it", "was né", "b"]} for i in range(4)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    where = {"data_files": {"test": str(folder / "rows.json")}, "cache_dir": str(folder / "datasets")}
    for name, task in TASKS.items():
        data = {"task": name, "dataset_path": "json", "dataset_kwargs": where, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | data))
    return [str(folder / f"{name}.yaml") for name in TASKS]


def responses(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    return [json.loads(line)["filtered_resps"] for line in path.read_text().split("\n") if line]


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.exhaustive), ["--apply_chat_template"]])
def test_each_kind_of_request_is_answered_as_by_the_hf_model(run, exported, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval.__main__")
    flags = [
        *flags,
        "--tasks",
        *write_tasks(tmp_path),
        "--model_args",
        "max_length=64",
        "--log_samples",
        "--output_path",
    ]
    assert cli.main(["score", str(run), "--batch_size", "2", *flags, str(tmp_path / "ours")]) == 0
    model = ["--model", "hf", "--model_args", f"pretrained={exported}", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["lm-eval", "run", *model, *flags, str(tmp_path / "theirs")])
    lm_eval.cli_evaluate()

    ours, theirs = ({task: responses(tmp_path / side, task) for task in TASKS} for side in ("ours", "theirs"))
    choices = np.array([ours["choose"], theirs["choose"]])
    np.testing.assert_allclose(*choices[..., 0].astype(float), atol=0.03)
    np.testing.assert_array_equal(*choices[..., 1])
    np.testing.assert_allclose(*np.array([ours["roll"], theirs["roll"]], float), rtol=1e-3)
    assert ours["write"] == theirs["write"] and any(text for (text,) in ours["write"])


def test_without_lm_eval_the_command_names_the_extra(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert cli.main(["score", str(run), "--tasks", "piqa"]) == 2
    assert "[lm-eval]" in capsys.readouterr().err


def test_the_start_token_is_added_once_to_a_text_and_never_to_a_chat(with_start_token):
    pytest.importorskip("lm_eval")
    from harness.lm_eval_model import HarnessLM

    model, messages = HarnessLM(with_start_token, max_length=64), [{"role": "user", "content": "it was"}]
    expected = model.tokenizer("it was").input_ids
    assert model.tok_encode("it was") == model.tok_encode("<end>it was", add_special_tokens=True) == expected
    chat = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert model.tok_encode(model.apply_chat_template(messages)) == chat
