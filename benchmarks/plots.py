"""The manual's two plots."""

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


def draw(axes, series, points, **labels):
    for label, (names, style) in series.items():
        axes.plot(*zip(*map(points.get, names), strict=True), style, label=label)
        for name in names if len(names) > 1 else ():  # the legend names a single point
            axes.annotate(name.rpartition("-")[2], points[name], xytext=(0, 6), textcoords="offset points", fontsize=7)
    axes.set(**labels)
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)


def kl(report):
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    points = {name: (own["bits_per_value"], own["mean_kl"]) for name, own in report["contenders"].items()}
    labels = {"xlabel": "bits held for each value, all included", "ylabel": "mean KL to the exact cache"}
    draw(axes, KL_SERIES, points, yscale="log", **labels)
    axes.legend(frameon=False)
    return figure


def recall(by_model, facts):
    figure, grid = plt.subplots(1, len(by_model), figsize=(8, 3.4), layout="constrained", sharey=True)
    for axes, (size, points) in zip(grid, by_model.items(), strict=True):
        draw(axes, RECALL_SERIES, points, title=f"SmolLM2-{size}", xlabel="MiB held", xscale="log")
        axes.set_xticks(ticks := [10, 20, 40, 80, 160], map(str, ticks))
        axes.minorticks_off()
    grid[0].set(ylabel=f"facts recalled, of {facts}", ylim=(0, 1.15 * facts))
    grid[-1].legend(frameon=False, loc="lower right")
    return figure
