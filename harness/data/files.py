"""Reads text files piece by piece, so that their size costs no memory. A file's suffix gives its format."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from harness.data import rows
from harness.errors import InputError
from harness.quantities import MIB

LONGEST_ROW = 64 * MIB  # In characters.
_PIECE = 2**16
_BATCH = 64  # Rows. Each may be a book.
_TITLE_LINES = 16
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_PLAIN = (".txt", ".text", ".md", ".rst", ".tex", ".raw")
_OTHER = (".zip", ".tar", ".tgz", ".xz", ".7z", ".pdf", ".rtf", ".doc", ".docx", ".odt", ".xls", ".xlsx", ".ods")
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # Python reads a byte that is not UTF-8 as one of these surrogates.


@dataclasses.dataclass
class _Cursor:
    """Where in a file the reading is, for messages."""

    path: Path
    unit: str = "line"
    number: int = 0

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except InputError as error:
            raise InputError(f"{self}: {error}") from None
        except PermissionError:
            raise InputError(f"{self.path} may not be read. Change its permissions.") from None
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            kind = "".join(self.path.suffixes[-2:])
            raise InputError(f"{self} cannot be read as a {kind} file ({error}). Save or fetch it again.") from None

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}" if self.number else str(self.path)


def suffix(path: Path) -> str:
    """That of the format: under any compression, and under what Notepad or a second download adds to a table's."""
    path = Path(path.stem) if path.suffix.lower() in _CODECS else path
    inner, outer = Path(path.stem).suffix.lower(), path.suffix.lower()
    return inner if inner in _ROWS and (outer == ".txt" or outer[1:].isdigit()) else outer


def has_rows(path: Path) -> bool:
    return suffix(path) in _ROWS


def is_known(path: Path) -> bool:
    """Whether its name says that it holds text."""
    return suffix(path) in (*_PLAIN, *_ROWS)


def check(path: Path) -> None:
    if suffix(path) in _OTHER:
        raise InputError(f"harness does not read {path}. Unpack it, or save it as .txt, .jsonl, .csv or .parquet.")


def pieces(paths: Iterable[Path], reading: rows.Reading) -> Iterator[str]:
    """Together they are the files' text: their documents, with a blank line between two. A plain file is one."""
    separator = ""
    for path in paths:
        with (cursor := _Cursor(path)).naming():
            if read_rows := _ROWS.get(suffix(path)):
                documents: Iterable[Iterable[str]] = ([reading.document(row)] for row in read_rows(cursor, reading))
            else:
                documents = [_plain(cursor)]
            for parts in map(iter, documents):
                if first := _first_words(parts):
                    yield from itertools.chain([separator, first], parts)
                    separator = "\n\n"


def _first_words(parts: Iterator[str]) -> str:
    """Up to the first part that is not blank; or nothing, if there is none."""
    blank = ""
    for part in parts:
        if part.strip():
            return blank + part
        blank = (blank + part)[-_PIECE:]
    return ""


def _open(path: Path) -> IO[str]:
    import pyarrow

    stream = pyarrow.input_stream(path.open("rb"), compression=_CODECS.get(path.suffix.lower()))
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _utf8(cursor: _Cursor, text: str) -> str:
    if (not text.isascii() or "\0" in text) and (found := _NOT_UTF8.search(text)):
        cursor.number += text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise InputError("it holds a NUL byte, as UTF-16 and binary files do. Save it as UTF-8, with no NULs.")
        raise InputError(f"the byte 0x{ord(found[0]) & 0xFF:02X} is not UTF-8 text. Save the file as UTF-8.")
    return text


def _plain(cursor: _Cursor) -> Iterator[str]:
    with _open(cursor.path) as file:
        cursor.number = 1
        while piece := file.read(_PIECE):
            yield _utf8(cursor, piece)
            cursor.number += piece.count("\n")


def _lines(cursor: _Cursor) -> Iterator[str]:
    with _open(cursor.path) as file:
        for cursor.number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise InputError(f"it is longer than the limit of {LONGEST_ROW:,} characters. Split it into rows.")
            yield _utf8(cursor, line).removeprefix("\ufeff")  # Files that were joined keep their marks.


def _json_rows(cursor: _Cursor, _: rows.Reading) -> Iterator[Any]:
    return (rows.parsed(line, "it") for line in _lines(cursor) if line.strip())


def _header(cursor: _Cursor, lines: Iterator[str], reading: rows.Reading) -> tuple[list[str], dict[str, Any]]:
    """The names of the columns, and the dialect that they are written in. Titles of one cell may stand above them."""
    first: tuple[int, list[str]] | None = None
    for line in itertools.islice(filter(str.strip, lines), _TITLE_LINES):
        splits = {one: next(csv.reader([line], delimiter=one, skipinitialspace=True)) for one in _DELIMITERS}
        for one, cells in splits.items():
            if reading.among(cells):
                if line.count('"') % 2:
                    raise InputError("a column's name has a line break or a lone quote in it. Remove that.")
                spaced = len(cells) > 1 and all(c.startswith(" ") for c in next(csv.reader([line], delimiter=one))[1:])
                return cells, {"delimiter": one if cells[1:] else _NO_DELIMITER, "skipinitialspace": spaced}
        filled = [cell for cell in max(splits.values(), key=len) if cell.strip()]
        first = first or (cursor.number, filled)
        if len(filled) > 1:  # The table has begun, and a later row could hold a column's name as its text.
            break
    if first:
        cursor.number, names = first
        raise reading.missing(names)
    return [], {}


def _csv_rows(cursor: _Cursor, reading: rows.Reading) -> Iterator[Any]:
    csv.field_size_limit(LONGEST_ROW)
    header, dialect = _header(cursor, lines := _lines(cursor), reading)
    places, start = {name: header.index(name) for name in reading.among(header)}, cursor.number + 1
    named, width = max((n for n, name in enumerate(header, 1) if name.strip()), default=0), 0
    try:
        for cells in csv.reader(lines, strict=True, **dialect):
            end, cursor.number = cursor.number, start
            if "".join(cells).strip() and cells != header:
                width = width or max(len(header), len(cells))  # Some programs end every row with a delimiter.
                if "".join(cells[named:]) or not max(places.values()) < len(cells) <= width:
                    raise InputError(
                        f"it has {len(cells)} cells, and the header names {named}. "
                        f"Put double quotes around text that holds {dialect['delimiter']!r} or a line break."
                    )
                yield {name: cells[place] for name, place in places.items()}
            start = end + 1
    except csv.Error as error:
        cursor.number = start
        raise InputError(f"it is not valid CSV ({error}). Quote the whole cell, and double each quote in it.") from None


def _arrow_rows(cursor: _Cursor, batches: Iterable[Any]) -> Iterator[Any]:
    cursor.unit = "row"
    for batch in batches:
        for start in range(0, len(batch), _BATCH):
            for row in batch.slice(start, _BATCH).to_pylist():
                cursor.number += 1
                yield {name: value.decode() if isinstance(value, bytes) else value for name, value in row.items()}


def _parquet_rows(cursor: _Cursor, reading: rows.Reading) -> Iterator[Any]:
    import pyarrow.parquet

    with cursor.path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True)
        columns = reading.chosen(table.schema_arrow.names)
        yield from _arrow_rows(cursor, table.iter_batches(_BATCH, columns=columns, use_threads=False))


def _stream_rows(cursor: _Cursor, reading: rows.Reading) -> Iterator[Any]:
    """As the `datasets` library saves them."""
    import pyarrow.ipc

    with cursor.path.open("rb") as file:
        columns = reading.chosen((stream := pyarrow.ipc.open_stream(file)).schema.names)
        yield from _arrow_rows(cursor, (batch.select(columns) for batch in stream))


_ROWS: dict[str, Callable[[_Cursor, rows.Reading], Iterator[Any]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _csv_rows),
    ".parquet": _parquet_rows,
    ".arrow": _stream_rows,
}
