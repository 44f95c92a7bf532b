"""Reads a text file. JSON Lines give their documents; anything else is plain text."""

import json
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.quantities import MIB, format_size

LARGEST_FILE = 64 * MIB
_NOT_PLAIN = (".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".pdf", ".docx")


def check(path: Path) -> None:
    """Finds what can be found wrong without reading the file."""
    if not path.is_file():
        raise InputError(f"There is no text file at {path}. Name a .txt or .jsonl file, or 'self' for generated text.")
    if path.suffix.lower() in _NOT_PLAIN:
        raise InputError(f"{path} is a {path.suffix} file, which harness does not read. Save it as .txt or .jsonl.")
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path} is larger than {format_size(LARGEST_FILE)}. Give a part of it; 2 MiB is plenty.")


def read(path: Path) -> str:
    check(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        rows = (_document(line, f"{path}, line {n}") for n, line in enumerate(text.split("\n"), 1) if line.strip())
        text = "\n\n".join(row for row in rows if row.strip())
    if not text.strip():
        raise InputError(f"{path} holds no text. Give a file with some, or 'self' for generated text.")
    return text


def _document(line: str, where: str) -> str:
    try:
        row: Any = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}). Each line must be one JSON object.") from None
    match row:
        case {"text": str(text)}:
            pass
        case {"text": None}:
            text = ""
        case {"messages": [*messages]} if all(
            isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages
        ):
            text = "\n".join(message["content"] for message in messages)
        case _:
            raise InputError(f'{where} needs a "text" string, or "messages" that each have a "content" string.')
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
