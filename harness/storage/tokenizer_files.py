"""Loads a tokenizer from a model's files, and checks that it decodes what it encodes."""

import codecs
import tempfile
from pathlib import Path
from typing import Any

from harness.common import imports
from harness.common.errors import InputError
from harness.storage import source, tiktoken_file

_MIXED_TEXT = "The value of x is 42,\n  café 日本"
_PLAIN_WORDS = "it is the one"
_SPACE_MARKS = "Ġ▁"  # How byte-level BPE and SentencePiece write a space inside a token.


def copy_support_files(folder: Path, target: Path) -> None:
    """Copies a model's config, tokenizer and chat templates.

    Byte order marks are dropped: transformers refuses them in JSON, and would put a template's into prompts. Kimi's
    tokenizer is converted, since its code is not copied.
    """
    for name, path in source.support_files(folder).items():
        source.check_file(path)
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    if tiktoken_file.is_kimi(folder):
        tiktoken_file.convert(folder, target)


def has_tokenizer(folder: Path) -> bool:
    vocabularies = {"tokenizer.json", "tokenizer.model", "vocab.json"}
    return not vocabularies.isdisjoint(source.support_files(folder)) or tiktoken_file.is_kimi(folder)


def load(folder: Path) -> Any:
    """Returns the transformers tokenizer of the model in `folder`.

    It is loaded from a copy of the files that an artifact keeps, so no other file can make the two differ.
    """
    if not has_tokenizer(folder):
        raise InputError(
            f"{folder} has no tokenizer, or only one in code, which harness never runs. "
            "Save the model's tokenizer.json beside its weights."
        )
    with tempfile.TemporaryDirectory() as copy:
        copy_support_files(folder, Path(copy))
        try:
            tokenizer = _from_pretrained(Path(copy))
            keeps_spaces = _keeps_spaces(tokenizer)
        except Exception as error:  # The tokenizers library raises the bare type.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"The tokenizer in {folder} asks for code of its own, which harness never runs. If its "
                    "tokenizer.json is complete, remove auto_map and tokenizer_class from tokenizer_config.json."
                ) from None
            cause = str(error).replace(copy, str(folder))
            raise InputError(f"The tokenizer in {folder} does not load ({cause}). Fetch it again.") from None
    if not keeps_spaces:
        raise InputError(
            f"The tokenizer in {folder} turns {_PLAIN_WORDS!r} into {_round_trip(tokenizer, _PLAIN_WORDS)!r}, so "
            "replies would be garbled. Give it a tokenizer.json whose pre_tokenizer and decoder fit its vocabulary."
        )
    if not tokenizer.chat_template and (folder / source.PROCESSOR_TEMPLATE).exists():
        template = source.read_json(folder / source.PROCESSOR_TEMPLATE).get("chat_template")
        tokenizer.chat_template = template if isinstance(template, str) else None
    return tokenizer


def _from_pretrained(folder: Path) -> Any:
    """Loads the class that transformers picks, unless that garbles text which tokenizer.json alone keeps.

    A class such as LlamaTokenizer takes only the vocabulary from that file, and brings its own pre-tokenizer and
    decoder. Some models name it for a byte-level vocabulary, which it does not fit.
    """
    with imports.of_transformers():
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

    picked = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if _is_lossless(picked) or not (folder / "tokenizer.json").exists():
        return picked
    as_written = PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
    return as_written if _is_lossless(as_written) or not _keeps_spaces(picked) else picked


def _round_trip(tokenizer: Any, text: str) -> str:
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False).strip()


def _is_lossless(tokenizer: Any) -> bool:
    try:
        return _round_trip(tokenizer, _MIXED_TEXT) == _MIXED_TEXT
    except Exception:  # The wrong class may want an <unk> that the vocabulary lacks. The library raises the bare type.
        return False


def _keeps_spaces(tokenizer: Any) -> bool:
    """Whether words come back apart. That holds even if the tokenizer normalizes text or lacks some characters."""
    decoded = _round_trip(tokenizer, _PLAIN_WORDS)
    return " " in decoded and not any(mark in decoded for mark in _SPACE_MARKS)
