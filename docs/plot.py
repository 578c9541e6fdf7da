"""Draws quality.png from the output of `cachekit bench MODEL --quality TEXT --json`: python docs/plot.py REPORT."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

results = json.loads(Path(sys.argv[1]).read_text())["contenders"]
SERIES = {
    "cachekit": (["cachekit-2bit", "cachekit-k4v2", "cachekit-4bit", "cachekit-8bit"], "o-"),
    "stock quanto": (["stock-quanto-2bit", "stock-quanto-4bit"], "s--"),
    "stock hqq": (["stock-hqq-2bit", "stock-hqq-4bit"], "^--"),
    "stock fp8": (["stock-fp8"], "D"),
}
figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
for label, (names, style) in SERIES.items():
    points = [(results[name]["bits_per_value"], results[name]["mean_kl"]) for name in names]
    axes.plot(*zip(*points, strict=True), style, label=label)
    for name, point in zip(names, points, strict=True):
        axes.annotate(name.rpartition("-")[2], point, xytext=(6, 4), textcoords="offset points", fontsize=8)
axes.set(xlabel="bits held for each value, all included", ylabel="mean KL to the exact cache", yscale="log")
axes.margins(0.1)
axes.legend(frameon=False)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("quality.png"), dpi=110)
