"""Draws quality.png and recall.png from outputs of `cachekit bench MODEL --quality TEXT --json`.

python docs/plot.py REPORT...: the KL is the first report's, and recall is summed over each model's reports.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

KL_SERIES = {
    "cachekit": (["cachekit-2bit", "cachekit-k4v2", "cachekit-4bit", "cachekit-8bit"], "o-"),
    "stock quanto": (["stock-quanto-2bit", "stock-quanto-4bit"], "s--"),
    "stock hqq": (["stock-hqq-2bit", "stock-hqq-4bit"], "^--"),
    "stock fp8": (["stock-fp8"], "D"),
}
RECALL_SERIES = {
    "compressed": ([*(f"cachekit-keep{share}" for share in (10, 20, 30, 50)), "exact"], "o-"),
    "stock quanto, 4 bits": (["stock-quanto-4bit"], "s"),
    "4 bits": (["cachekit-4bit"], "^"),
    "compressed, 4 bits": (["cachekit-keep30-4bit"], "D"),
}


def draw(axes: Any, series: dict[str, Any], points: dict[str, tuple[float, float]], **labels: Any) -> None:
    for label, (names, style) in series.items():
        axes.plot(*zip(*map(points.get, names), strict=True), style, label=label)
        for name in names if len(names) > 1 else ():  # the legend names a single point
            axes.annotate(name.rpartition("-")[2], points[name], xytext=(0, 6), textcoords="offset points", fontsize=7)
    axes.set(**labels)
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)


def kl(report: dict[str, Any]) -> Any:
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    points = {name: (own["bits_per_value"], own["mean_kl"]) for name, own in report["contenders"].items()}
    labels = {"xlabel": "bits held for each value, all included", "ylabel": "mean KL to the exact cache"}
    draw(axes, KL_SERIES, points, yscale="log", **labels)
    axes.legend(frameon=False)
    return figure


def recall(reports: list[dict[str, Any]]) -> Any:
    by_model = defaultdict(list)
    for report in filter(lambda own: "recall" in own, reports):
        by_model[report["setup"]["model"].rpartition("/")[2]].append(report["recall"])
    figure, grid = plt.subplots(1, len(by_model), figsize=(8, 3.4), layout="constrained", sharey=True, squeeze=False)
    for axes, (model, texts) in zip(grid[0], by_model.items(), strict=True):
        points = {}
        for name in texts[0]["contenders"]:
            nbytes, count = (sum(own["contenders"][name][key] for own in texts) for key in ("cache_bytes", "recalled"))
            points[name] = nbytes / len(texts) / 2**20, count
        draw(axes, RECALL_SERIES, points, title=model, xlabel="MiB held", xscale="log")
        axes.set_xticks(ticks := [10, 20, 40, 80, 160], map(str, ticks))
        axes.minorticks_off()
    facts = sum(own["facts"] for own in texts)
    grid[0, 0].set(ylabel=f"facts recalled, of {facts}", ylim=(0, 1.15 * facts))
    grid[0, -1].legend(frameon=False, loc="lower right")
    return figure


if __name__ == "__main__":
    reports = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    for name, figure in [("quality.png", kl(reports[0])), ("recall.png", recall(reports))]:
        figure.savefig(Path(__file__).with_name(name), dpi=110)
