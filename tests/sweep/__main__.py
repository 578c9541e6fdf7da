import sys
from multiprocessing import get_context

import transformers

from tests import media_zoo
from tests.sweep import SECTIONS, faults, survey_quietly, table


def main(arguments):
    names, writes = set(arguments) - {"--write"}, "--write" in arguments
    rows = [(title, name) for title, checks in SECTIONS.items() for name in checks.names() if name in (names or [name])]
    if unknown := names - {name for _, name in rows}:
        return f"No such architecture: {', '.join(sorted(unknown))}"
    with get_context("spawn").Pool(2, maxtasksperchild=25) as pool:
        found = dict(zip(rows, pool.starmap(survey_quietly, rows, 1), strict=True))
    expected, failed = table.read(), False
    same_release = f"with transformers {transformers.__version__}." in table.PATH.read_text()
    for name in sorted(media_zoo.CLASSES.keys() - media_zoo.RECIPES.keys() - media_zoo.UNBUILT.keys()):
        print(f"{name} has no recipe in tests/media_zoo, so its images, audio or encoder are left to transformers.")
    for row, (cells, _) in found.items():
        pinned = expected.get(row, [{}])[0]
        changed = faults(cells) if writes else {key: cell for key, cell in cells.items() if cell != pinned.get(key)}
        for column, cell in changed.items():
            print(f"{row[1]}, {column}: {cell}, and the table has {pinned.get(column)}")
        # What transformers does by itself may change with its release.
        failed |= any(same_release or not column.startswith("stock") for column in changed)
    if writes and not failed:
        table.write(expected | found)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
