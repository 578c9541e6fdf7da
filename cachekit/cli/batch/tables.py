"""Reads the rows of CSV, TSV and Parquet as records."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from cachekit.cli.batch.records import Record, record
from cachekit.cli.batch.template import plain_name
from cachekit.errors import CacheError
from cachekit.formatting import format_bytes

MOST_BYTES = 1 << 30  # of a file, also once it is unpacked
_ONE_COLUMN = "\0"  # a separator that no text has, as the cells of a single column need no quotes
SEPARATORS = (_ONE_COLUMN, ",", ";", "\t", "|")
_TITLE_ROWS = 20  # that may stand above the header
_HEAD = 1 << 20  # characters in which the header is looked for
_ROW_NUMBER = "__index_level_0__"  # pandas adds this to Parquet once a row has been dropped or moved

IsHeader = Callable[[list[str]], bool]


def check_unpacked(nbytes: int) -> None:
    if nbytes > MOST_BYTES:
        raise CacheError(f"It unpacks to more than {format_bytes(MOST_BYTES)}, which is the limit. Split it.")


def _rows(text: str, separator: str, **options: bool) -> Any:
    csv.field_size_limit(MOST_BYTES)  # a record has a limit of its own
    return csv.reader(io.StringIO(text), delimiter=separator, **options)  # type: ignore[arg-type]


def find_header(text: str, is_header: IsHeader, separators: Any = SEPARATORS) -> tuple[int, str] | None:
    """The first row that has the columns which are needed, and the separator with which it has them."""
    found = []
    for separator in separators:
        with suppress(csv.Error):
            widest = 0  # a title has fewer cells than the header. A row that has as many is data
            for place, row in enumerate(islice(_rows(text[:_HEAD], separator, skipinitialspace=True), _TITLE_ROWS)):
                if (width := sum(bool(cell.strip()) for cell in row)) > widest and is_header(row):
                    found.append((place, separator))
                widest = max(widest, width)
    return min(found, key=lambda own: own[0], default=None)


def first_row(text: str) -> list[str]:
    return max((next(_rows(text.lstrip()[:2000], separator), []) for separator in SEPARATORS), key=len)


def table_records(text: str, start: int, separator: str) -> Iterator[Record]:
    """Of the rows after the header, which is at `start`. They are numbered as a spreadsheet shows them."""
    is_spaced = all(cell[:1] == " " for cell in next(islice(_rows(text[:_HEAD], separator), start, None))[1:] or [""])
    rows, number = _rows(text, separator, strict=True, skipinitialspace=is_spaced), start
    try:
        header = [name.strip() for name in next(islice(rows, start, None))]
        for name in {name for name in header if name and header.count(name) > 1}:
            raise CacheError(f"It has two columns that are called {name!r}. Rename one.")
        number += 1
        for number, row in enumerate(rows, start + 2):
            if "".join(row).strip() and [cell.strip() for cell in row] != header:  # joined files repeat it
                yield record(number, _by_column, header, row)
    except csv.Error as error:
        raise CacheError(
            f"Row {number + 1} has a stray quotation mark. Quote its cell, and double those in it."
        ) from error


def _by_column(header: list[str], row: list[str]) -> dict[str, Any]:
    if "".join(row[len(header) :]).strip():
        raise CacheError(f"It has {len(row)} cells, and the header {len(header)}. Put quotes around its text.")
    cells = enumerate(zip_longest(header, row[: len(header)], fillvalue=""), 1)
    return {name or f"column {place}": _value(name, cell) for place, (name, cell) in cells}


def _value(column: str, cell: str) -> str | None:
    """pandas writes a list as Python prints it, which would pass for text."""
    if (name := plain_name(column)) in ("stop", "stop_strings"):
        if cell.startswith("['") and cell.endswith("]"):
            raise CacheError(f'Its {column} is a list as Python prints it. Write it as JSON, as in ["a", "b"].')
        return cell or None  # a line break is a common stop
    if name == "prompt" and re.match(r"""\[\{['"](role|content)['"]:""", cell):
        raise CacheError('Its prompt is a conversation. Write that as JSON, in a column that is called "messages".')
    return cell if cell.strip() else None


def parquet_records(data: bytes) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise CacheError("Parquet needs a reader. Run: pip install pyarrow") from error
    number = size = 0
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        # pandas keeps an index of evenly spaced numbers only as its start and its step.
        indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        ranges = [own for own in indices if isinstance(own, dict) and own["name"]]
        for batch in file.iter_batches(batch_size=64):
            check_unpacked(size := size + batch.nbytes)
            # Widened as it is, float32's 0.7 would be 0.699999988.
            columns = [own.cast("string").cast("float64") if own.type == "float32" else own for own in batch.columns]
            for row in pyarrow.record_batch(columns, batch.schema.names).to_pylist():
                if type(row.get(_ROW_NUMBER)) is int:
                    del row[_ROW_NUMBER]
                index = {str(own["name"]): own["start"] + number * own["step"] for own in ranges}
                number += 1
                if any(value not in (None, "") for value in row.values()):
                    yield record(number, _as_json, index | row)
    except (OSError, pyarrow.ArrowException) as error:
        raise CacheError(f"It is not a whole Parquet file ({error}). Save it again.") from error


def _as_json(row: dict[str, Any]) -> dict[str, Any]:
    """Dates become text. A nested column has all fields that any of its rows has, so the empty ones go."""

    def without_nulls(own: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in own.items() if value is not None}

    def as_text(value: Any) -> str:
        return str(value).removesuffix(" 00:00:00")  # pandas keeps a date as its midnight

    return dict.fromkeys(row) | json.loads(json.dumps(row, default=as_text), object_hook=without_nulls)
