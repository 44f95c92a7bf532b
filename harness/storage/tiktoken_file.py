"""Converts Kimi's tiktoken vocabulary to a tokenizer.json, so that the checkpoint's tokenizer code is never run."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.common import imports
from harness.common.errors import InputError
from harness.storage import source

_SETTINGS = "tokenizer_config.json"
# A tiktoken file has only the ranks. How text is split into words is in the code, which is known by this name.
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = "|".join(
    [
        r"[\p{Han}]+",
        _WORD.format(letters=f"{_UPPER}*{_LOWER}+"),
        _WORD.format(letters=f"{_UPPER}+{_LOWER}*"),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_MOST_ADDED = 2**16


def is_kimi(folder: Path) -> bool:
    """Whether a model has Kimi's tokenizer, and no tokenizer.json for it."""
    names = source.support_files(folder)
    if "tokenizer.json" in names or not {source.TIKTOKEN, _SETTINGS} <= names.keys():
        return False
    return _KIMI_CLASS in json.dumps(source.read_json(folder / _SETTINGS).get("auto_map"))


def convert(folder: Path, target: Path) -> None:
    """Writes a tokenizer.json into `target`, and settings that name no code."""
    import tokenizers

    with imports.of_transformers():
        from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _read_ranks(folder / source.TIKTOKEN)
    settings = source.read_json(folder / _SETTINGS)
    converter = TikTokenConverter(pattern=KIMI_SPLIT)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own reader needs tiktoken, which keeps a copy of each file.
    converted = converter.converted()
    added = _added_tokens(folder / _SETTINGS, settings, first=len(ranks))
    converted.add_tokens([tokenizers.AddedToken(text, special=special, normalized=False) for text, special in added])
    converted.save(str(target / "tokenizer.json"), pretty=False)
    del settings["auto_map"]
    (target / _SETTINGS).write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2))


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Reads lines of a token in base64 and its rank."""
    ranks = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise InputError(
                f"Line {number} of {path} is not a token in base64 and its rank. Fetch it again."
            ) from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{path} lacks some tokens, or repeats some. Fetch it again.")
    return ranks


def _added_tokens(path: Path, settings: Mapping[str, Any], first: int) -> list[tuple[str, bool]]:
    """Returns the text of each id from `first` on, and whether it is special. Ids with no text are reserved."""
    try:
        named = {
            int(number): (str(token["content"]), bool(token.get("special", True)))
            for number, token in settings["added_tokens_decoder"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        named = {}
    if not named or min(named) < first or max(named) >= first + _MOST_ADDED:
        raise InputError(
            f"The added_tokens_decoder of {path} does not follow on from {source.TIKTOKEN}. Fetch both again."
        )
    return [named.get(number, (f"<|reserved_token_{number}|>", True)) for number in range(first, max(named) + 1)]
