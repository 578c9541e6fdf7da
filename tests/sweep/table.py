"""Reads and writes docs/support-table.md."""

from collections import Counter
from pathlib import Path

import transformers

from tests import media_zoo, zoo
from tests.sweep import SECTIONS

PATH = Path(__file__).parents[2] / "docs/support-table.md"


def read():
    """(section, name) -> the cells by column, and the notes."""
    rows = {}
    for part in PATH.read_text().split("\n## ")[1:]:
        section, _, table = part.partition("\n")
        if section in SECTIONS:
            header, _, *lines = table[table.index("| architecture") :].splitlines()
            for name, *cells, note in map(_cells, lines):
                rows[section, name] = dict(zip(_cells(header)[1:-1], cells, strict=True)), note
    return rows


def write(rows):
    lines = [
        "# Support table\n",
        f"Written by `python -m tests.sweep --write` with transformers {transformers.__version__}. "
        "[Supported models](models.md) explains the method and the words.",
    ]
    for section, checks in SECTIONS.items():
        own = {name: rows[section, name] for name in checks.names()}
        lines += [f"\n## {section}\n", f"{len(own)} architectures.\n", "| check | results |\n|---|---|"]
        for column in checks.CHECKS:
            counts = Counter(cells[column] for cells, _ in own.values())
            lines.append(_line(column, "; ".join(f"{count} {cell}" for cell, count in counts.most_common())))
        lines += ["", _line("architecture", *checks.CHECKS, "notes"), "|---" * (len(checks.CHECKS) + 2) + "|"]
        lines += [_line(name, *cells.values(), note) for name, (cells, note) in own.items()]
    unbuilt = {
        name: why for name, why in (zoo.UNSUPPORTED | media_zoo.UNBUILT).items() if name not in media_zoo.RECIPES
    }
    lines += [
        "\n## Not swept\n",
        "| architecture | why |\n|---|---|",
        *(_line(*row) for row in sorted(unbuilt.items())),
    ]
    PATH.write_text("\n".join(lines) + "\n")


def _cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _line(*cells):
    return f"| {' | '.join(cells)} |"
