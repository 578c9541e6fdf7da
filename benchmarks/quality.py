"""What quantizing and compressing lose, on two models and three texts. It also draws the manual's two plots."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Annotated

from typer import Option

from benchmarks import plots
from cachekit import CacheError
from cachekit.cli.bench import quality
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Workload
from cachekit.cli.options import Dtype
from cachekit.cli.textfile import read_text
from cachekit.formatting import table

DOCS = Path(__file__).parents[1] / "docs"
GPL = Path("/usr/share/common-licenses/GPL-3")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
FOUR_BITS = ["cachekit-4bit", "stock-quanto-4bit"]
SMALLER = [*(f"cachekit-keep{share}" for share in (50, 30, 20, 10)), "cachekit-keep30-4bit", *FOUR_BITS]


def measure(
    licence: Annotated[Path, Option(help="A text file with the GNU GPL, version 3.")] = GPL,
    alike: Annotated[bool, Option("--alike", help="Give the table of facts that are alike, and no other.")] = False,
    threads: Annotated[int, Option(min=1, help="torch's thread count.")] = 1,
):
    if not licence.is_file():
        raise CacheError(f"There is no {licence}. Give --licence a text file with the GNU GPL, version 3.")
    prose = "".join(topics[name] for name in ("execmodel", "objects", "types")).rstrip("\n")
    texts = {"prose": prose, "licence": read_text(licence), "code": read_text(Path(argparse.__file__))}
    reports = {size: {} for size in MODELS}
    for size, name in MODELS.items():
        model, tokenizer = load(setup := Setup(name, precision=Dtype.bf16, threads=threads))
        for kind, text in texts.items():
            if alike:
                reports[size][kind] = quality.recall_of(model, tokenizer, Workload(text), "alike", ["exact", *SMALLER])
                continue
            # The first report has every quantized cache, and those on the other texts have the recall.
            only = None if (size, kind) == ("135M", "prose") else ",".join(FOUR_BITS)
            reports[size][kind] = quality.measure(model, tokenizer, Workload(text, only=only), with_recall=False)
            if kind != "prose":
                found = quality.recall_of(model, tokenizer, Workload(text), "distinct", ["exact", *SMALLER])
                reports[size][kind]["recall"] = found
    if not alike:
        draw(reports)
    return {
        "setup": describe(setup, model) | {"model": " and ".join(MODELS.values())},
        "alike" if alike else "reports": reports,
    }


def draw(reports):
    facts = sum(report["recall"]["facts"] for report in reports["135M"].values() if "recall" in report)
    points = {size: recalled(texts) for size, texts in reports.items()}
    plots.kl(reports["135M"]["prose"]).savefig(DOCS / "quality.png", dpi=110)
    plots.recall(points, facts).savefig(DOCS / "recall.png", dpi=110)


def kl_table(reports):
    def cell(report):
        ours, stock = (report["contenders"][name]["mean_kl"] for name in FOUR_BITS)
        return f"{ours:.4f} against {stock:.4f}: {stock / ours:.1f}"

    return table([["", *reports["135M"]], *([size, *map(cell, texts.values())] for size, texts in reports.items())])


def recalled(texts):
    """name -> the mean MiB of its cache, and the facts that it recalls in all texts."""
    results = [report["recall"]["contenders"] for report in texts.values() if "recall" in report]
    return {
        name: (mean(own[name]["cache_bytes"] for own in results) / 2**20, sum(own[name]["recalled"] for own in results))
        for name in ["exact", *SMALLER]
    }


def recall_table(reports):
    points = {size: recalled(texts) for size, texts in reports.items()}
    header = ["", *(f"{size}: {unit}" for size in points for unit in ("MiB", "facts"))]
    rows = [
        [name, *(cell for own in points.values() for cell in (f"{own[name][0]:.1f}", str(own[name][1])))]
        for name in points["135M"]
    ]
    return table([header, *rows])


def alike_table(reports):
    """Of the facts that the whole cache recalls, how many each smaller one still does."""

    def kept(name, texts):
        results = [own["contenders"] for own in texts.values()]
        return str(sum(len({*own[name]["facts"]} & {*own["exact"]["facts"]}) for own in results))

    header = ["", *(f"{size}, of {sum(own['facts'] for own in texts.values())}" for size, texts in reports.items())]
    return table([header, *([name, *(kept(name, own) for own in reports.values())] for name in ["exact", *SMALLER])])


def render(report):
    if "alike" in report:
        return alike_table(report["alike"])
    reports = report["reports"]
    each = [f"{size}, {kind}: {quality.render(own)}" for size, texts in reports.items() for kind, own in texts.items()]
    return "\n\n".join([*each, kl_table(reports), recall_table(reports)])
