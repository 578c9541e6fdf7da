"""Reads a file of requests in any of its formats. Each request is called a line."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from cachekit.cli.batch import openai
from cachekit.cli.batch.fields import OPTIONS, fields_of
from cachekit.cli.batch.records import Record, json_records, record
from cachekit.cli.batch.tables import (
    MOST_BYTES,
    SEPARATORS,
    check_unpacked,
    find_header,
    first_row,
    parquet_records,
    table_records,
)
from cachekit.cli.batch.template import Template, plain_name
from cachekit.cli.options import BatchFiles
from cachekit.cli.textfile import as_text, read_bytes
from cachekit.errors import CacheError

# How zip and so .xlsx, .xls, bzip2, xz and zstd begin.
_ARCHIVES = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".tab": "csv"}


@dataclass(frozen=True)
class Line:
    """One that is well formed, unless it has a `fault`."""

    number: int
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    copy: int = 0  # which of the lines that ask the very same it is, so that each draws samples of its own

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name in OPTIONS}


def read_lines(files: BatchFiles) -> list[Line]:
    template = None if files.template is None else Template(files.template)
    data, suffix = read_bytes(path := files.file, MOST_BYTES), files.unpacked_name.suffix.lower()
    try:
        lines = [_line(own, template) for own in _records(_unpacked(data), files.kind, suffix, template)]
    except CacheError as error:
        raise CacheError(f"Cannot read {path}. {error}") from error
    if not lines:
        raise CacheError(f'{path} is empty. Each line is a request, such as {{"prompt": "Hello"}}.')
    if all(line.fault for line in lines):
        hint = ' If pandas wrote the file, give it orient="records".' * (suffix == ".json" and len(lines) == 1)
        raise CacheError(f"No line of {path} is a request. Line {lines[0].number}: {lines[0].fault}{hint}")
    return lines


def _line(own: Record, template: Template | None) -> Line:
    if own.fault:
        return Line(own.number, fault=own.fault)
    if own.values and all(isinstance(cells, dict) and "".join(cells).isdecimal() for cells in own.values.values()):
        return Line(own.number, fault="Its values are whole columns, by the numbers of their rows.")
    try:
        is_openai = template is None and openai.is_request(own.values)
        return Line(own.number, openai.fields(own.values) if is_openai else fields_of(own.values, template))
    except CacheError as error:
        return Line(own.number, fault=str(error))


def _unpacked(data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MOST_BYTES + 1) if data[:2] == b"\x1f\x8b" else data
    except (EOFError, OSError, zlib.error) as error:
        raise CacheError(f"It is not a whole gzip file ({error}). Pack it again.") from error
    check_unpacked(len(data))
    return data


def _records(data: bytes, kind: str | None, suffix: str, template: Template | None) -> Iterator[Record]:
    """Without a `kind`, the name's suffix or the beginning of the data tells the format."""
    if data.startswith(_ARCHIVES):
        raise CacheError("It is a workbook, or an archive other than gzip. Save the sheet as CSV, or unpack it.")
    if kind == "parquet" or (kind is None and (suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1")):
        return parquet_records(data)
    if (kind := kind or _FORMATS.get(suffix)) in (None, "json"):
        try:  # a bad byte spoils only its line
            text = data.decode(json.detect_encoding(data), "surrogateescape")
        except UnicodeDecodeError as error:
            raise CacheError("It is not Unicode text. Save it as UTF-8.") from error
        if kind or re.match(r'\s*(\{\s*"|\[\s*[{"]|$)', text):
            return json_records(text)
    return _text_records(as_text(data, "It"), kind, suffix, template)


def _text_records(text: str, kind: str | None, suffix: str, template: Template | None) -> Iterator[Record]:
    def is_header(row: list[str]) -> bool:
        names = set(map(plain_name, row))
        return names >= template.columns.keys() if template else bool(names & {"prompt", "messages"})

    # Spreadsheets save tab-separated text as .txt, and there any other line is a prompt.
    is_plain = kind is None and suffix == ".txt"
    if kind != "lines":
        start = text.partition("\n")[0] if is_plain else text
        if header := find_header(start, is_header, ["\t"] if is_plain and not template else SEPARATORS):
            return table_records(text, *header)
    if kind == "lines" or is_plain or not text.strip():
        lines = enumerate(text.split("\n"), 1)
        return (record(number, dict, {"prompt": line}) for number, line in lines if line.strip())
    if kind is None:
        raise CacheError('It is no JSON, and has no "prompt" column. For one prompt a line, pass --format lines.')
    names, needed = first_row(text), template.columns if template else {"prompt": "prompt"}
    lacks = " and ".join(repr(own) for plain, own in needed.items() if plain not in map(plain_name, names))
    raise CacheError(
        f"It has no header with {lacks}. Its first row has {', '.join(map(repr, names))[:300]}. "
        f"Add such a header, or name the columns in --template, as in '{{{names[0].strip()[:40]}}}'."
    )
