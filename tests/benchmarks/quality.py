"""What quantizing and compressing lose, on two models and three texts. It also draws the manual's two plots."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from tempfile import TemporaryDirectory

from tests.benchmarks import bench, markdown, plots

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
FOUR_BITS = ["cachekit-4bit", "stock-quanto-4bit"]
SMALLER = [*(f"cachekit-keep{share}" for share in (50, 30, 20, 10)), "cachekit-keep30-4bit", *FOUR_BITS]


def measure(licence):
    """model -> text -> report. The first has every quantized cache, and those on the other texts have the recall."""
    with TemporaryDirectory() as folder:
        prose = Path(folder, "prose.txt")
        prose.write_text("".join(topics[name] for name in ("execmodel", "objects", "types")), encoding="utf-8")
        reports = {size: {} for size in MODELS}
        for size, name in MODELS.items():
            for text, path in {"prose": prose, "licence": licence, "code": argparse.__file__}.items():
                only = ["--only", ",".join(FOUR_BITS if text == "prose" else SMALLER)]
                options = ["--no-recall"] * (text == "prose") + only * ((size, text) != ("135M", "prose"))
                reports[size][text] = bench(name, "--quality", path, "--dtype", "bf16", *options)
    return reports


def kl_table(reports):
    def cell(report):
        ours, stock = (report["contenders"][name]["mean_kl"] for name in FOUR_BITS)
        return f"{ours:.4f} against {stock:.4f}: {stock / ours:.1f}"

    return markdown(["", *reports["135M"]], *([size, *map(cell, texts.values())] for size, texts in reports.items()))


def recalled(texts):
    """name -> the mean MiB of its cache, and the facts that it recalls in all texts."""
    results = [report["recall"]["contenders"] for report in texts.values() if "recall" in report]
    return {
        name: (mean(own[name]["cache_bytes"] for own in results) / 2**20, sum(own[name]["recalled"] for own in results))
        for name in ["exact", *SMALLER]
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.quality", description=__doc__)
    parser.add_argument("--licence", type=Path, default="/usr/share/common-licenses/GPL-3", help="the GNU GPL 3")
    if not (licence := parser.parse_args().licence).is_file():
        parser.error(f"There is no {licence}. Give --licence a text file with the GNU GPL, version 3.")
    reports = measure(licence)
    points = {size: recalled(texts) for size, texts in reports.items()}
    header = ["", *(f"{size}: {unit}" for size in points for unit in ("MiB", "facts"))]
    rows = [
        [name, *(cell for own in points.values() for cell in (f"{own[name][0]:.1f}", str(own[name][1])))]
        for name in points["135M"]
    ]
    print(kl_table(reports), markdown(header, *rows), sep="\n")
    facts = sum(report["recall"]["facts"] for report in reports["135M"].values() if "recall" in report)
    for name, figure in {"quality": plots.kl(reports["135M"]["prose"]), "recall": plots.recall(points, facts)}.items():
        figure.savefig(Path(__file__).parents[2] / f"docs/{name}.png", dpi=110)


if __name__ == "__main__":
    main()
