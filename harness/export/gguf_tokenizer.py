"""A model's tokenizer and chat template, as GGUF metadata.

llama.cpp has its own code for each way of splitting text into words, which a file picks by name.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import gguf

from harness.errors import InputError
from harness.models import source
from harness.models.tokenizer import Tokenizer

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the splits in turn, and whether a word that is a token skips the merges.
_SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_CASED_WORDS + r"\p{N}" + _REST.replace(r"[\r\n]*", r"[\r\n/]*"),), True): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER = -1e9  # The score of a piece that no merge gives.


def _refusal(why: str) -> InputError:
    return InputError(f'llama.cpp cannot reproduce this model\'s tokenizer: {why}. Set c.target = "harness" or "vllm".')


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("pretokenizers") or part.get("normalizers") or () for step in _steps(inner)]
    return [part] if part else []


def _split(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return json.dumps(step)


def _splitter(described: dict[str, Any]) -> str | None:
    """None for SentencePiece's way."""
    model, steps = described["model"], _steps(described.get("pre_tokenizer"))
    if model["type"] != "BPE":
        raise _refusal(f"it is of the type {model['type']!r}, not BPE")
    pieces = model.get("byte_fallback") and all(step["type"] == "Metaspace" for step in steps)
    for step in _steps(described.get("normalizer")):
        if step["type"] not in (("Prepend", "Replace") if pieces else ("NFC",)):
            raise _refusal(f"it has the normalizer {step['type']!r}")
    if pieces:
        return None
    splits = tuple(filter(None, map(_split, steps))), bool(model.get("ignore_merges"))
    if splits not in _SPLITTERS or all(step["type"] != "ByteLevel" for step in steps):
        raise _refusal("its pre_tokenizer splits words in a way that harness has no llama.cpp name for")
    return _SPLITTERS[splits]


def _described(folder: Path) -> dict[str, Any]:
    if (path := folder / "tokenizer.json").exists():
        return source.read_json(path)
    if backend := getattr(Tokenizer(folder).backend, "backend_tokenizer", None):
        return json.loads(backend.to_str())
    raise _refusal("it has no tokenizer.json")


def _special(folder: Path, described: dict[str, Any], size: int) -> gguf.SpecialVocab:
    """The special tokens and the chat template. gguf reads them from a folder, and only from plain UTF-8."""
    with tempfile.TemporaryDirectory() as name:
        plain = Path(name)
        (plain / "tokenizer.json").write_text(json.dumps(described | {"model": {}}))
        for file in (source.CONFIG, "tokenizer_config.json"):
            if (folder / file).exists():
                (plain / file).write_text(json.dumps(source.read_json(folder / file)))
        if (template := folder / "chat_template.jinja").exists():
            (plain / template.name).write_text(template.read_text("utf-8-sig"), "utf-8")
        special = gguf.SpecialVocab(plain, n_vocab=size)
    special.add_special_token.setdefault("bos", False)  # llama.cpp's default depends on the splitter.
    if "eos" in special.special_token_ids:  # Or it would take token 11 for a start.
        special.special_token_ids.setdefault("bos", special.special_token_ids["eos"])
    return special


class Vocabulary:
    """With a token for each of `size` rows. Reading one refuses a tokenizer for which llama.cpp has no code."""

    def __init__(self, folder: Path, size: int) -> None:
        described = _described(folder)
        try:
            self._splitter = _splitter(described)
            self._texts, self._kinds = zip(*self._tokens(described, size), strict=True)
            self._merges = [m.split(" ") if isinstance(m, str) else m for m in described["model"]["merges"]]
            self._adds_a_space = any(
                step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
                for step in _steps(described.get("normalizer")) + _steps(described.get("pre_tokenizer"))
            )
            self._special = _special(folder, described, size)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The tokenizer in {folder} is damaged ({error!r:.100}). Restore its files.") from None

    def _tokens(self, described: dict[str, Any], size: int) -> list[tuple[str, gguf.TokenType]]:
        model, kinds = described["model"], gguf.TokenType
        tokens = {number: (f"[PAD{number}]", kinds.UNUSED) for number in range(size)}
        for text, number in model["vocab"].items():
            tokens[number] = text, kinds.BYTE if not self._splitter and _BYTE.fullmatch(text) else kinds.NORMAL
        for added in described.get("added_tokens", ()):
            text, kind = added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED
            tokens[added["id"]] = text, kinds.UNKNOWN if text == model.get("unk_token") else kind
        return [tokens[number] for number in range(size)]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(self._texts)
        writer.add_token_types(self._kinds)
        if self._splitter:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        else:  # It joins first the neighbours that give the piece with the highest score.
            scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([scores.get(text, _NEVER) for text in self._texts])
            writer.add_add_space_prefix(self._adds_a_space)
        self._special.add_to_gguf(writer, quiet=True)
