"""Runs every architecture through every operation. docs/support-table.md holds the expected result of each.

python -m tests.sweep [NAME...]           fails if a cell differs from the table
python -m tests.sweep --write [NAME...]   writes the table, unless a cell is wrong
"""

import re
import warnings

import torch
import transformers

import cachekit
from cachekit.errors import one_line
from tests.sweep import encoded, inline, text

SECTIONS = {"Text": text, "Images and audio in the prompt": inline, "Encoders and prompts of their own": encoded}
WARNINGS = {
    "own mask ignores": "the cache applies a window that the model's mask ignores, as stock's does",
}
# A fast way has failed its check. The result is still right, so only the warning shows it.
FALLBACKS = re.compile("cachekit('s| cannot replay| expands| prefills with)")


def survey(section, name, columns=None, device="cpu"):
    """The verdict in each column, and the reasons for any that is not plainly right."""
    checks = SECTIONS[section]
    try:
        model, cells, notes = checks.build(name).to(device), {}, []
    except Exception as error:  # so that one new architecture does not end the sweep
        return dict.fromkeys(columns or checks.CHECKS, "UNBUILT"), one_line(error)[:150]
    for column in columns or checks.CHECKS:
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                cells[column] = checks.CHECKS[column](name, model, notes)
            except cachekit.CacheError as error:
                cells[column] = "refused"
                notes.append(str(error).split(": ")[-1].split(". ")[0])
            except Exception as error:
                crash = f"CRASHES ({type(error).__name__}: {' '.join(str(error).split())})"[:150]
                cells[column] = "fails" if column.startswith("stock") else crash
        said = " ".join(map(_text, caught))
        for words, note in WARNINGS.items():
            if cells[column] == "WRONG" and words in said:
                cells[column] = "warned"
                notes.append(note)
        if "Prefill again" in said or "store was skipped" in said:
            cells[column] = "WARNS of a change that nobody made"
        if fallback := next((text for text in map(_text, caught) if FALLBACKS.match(text)), None):
            cells[column] = f"FALLS BACK ({fallback})"
    return cells, "; ".join(dict.fromkeys(notes))


def _text(warning):
    return str(warning.message)


def faults(cells):
    return {column: cell for column, cell in cells.items() if cell[:5].isupper()}


def survey_quietly(section, name):
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    cells, note = survey(section, name)
    print(name, *cells.values(), note, sep=" | ", flush=True)
    return cells, note
