"""Draws the results of peers.py: each kernel's speed over dense cuBLAS. It needs matplotlib.

python studies/plot_peers.py results.json speed.svg
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

COLOURS = {"quantcheck": "#0b62c4", "Humming": "#e08a1e"}
TITLES = {"GPTQ": "GPTQ, 4 bits", "MXFP4": "MXFP4", "W4A4": "W4A4, whole layer"}
SIZES = [1, 16, 64, 256, 512, 4096]


def draw(axes: Any, rows: list[dict[str, Any]]) -> None:
    """A bar is the geometric mean over the layers."""
    sizes = [m for m in SIZES if any(row["m"] == m for row in rows)]
    names = [name for name in COLOURS if any(row["kernel"] == name for row in rows)]
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        places, heights = [], []
        for place, m in enumerate(sizes):
            speedups = [row["speedup"] for row in rows if (row["kernel"], row["m"]) == (name, m)]
            if speedups:
                places.append(place + (index + 0.5) * width - 0.4)
                heights.append(statistics.geometric_mean(speedups))
        bars = axes.bar(places, heights, width, color=COLOURS[name], label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(range(len(sizes)), [f"M = {m}" for m in sizes])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main(results: str, picture: str) -> None:
    contents = json.loads(Path(results).read_text())
    rows = contents.get("results")
    if contents.get("version") != 1 or not rows:
        sys.exit(f"{results} holds no results of this version of peers.py; run that again")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(TITLES), figsize=(11, 3.4), sharey=True, width_ratios=[6, 4, 2], layout="constrained"
    )
    for axes, (weights, title) in zip(panels, TITLES.items(), strict=True):
        if chosen := [row for row in rows if row["weights"] == weights]:
            draw(axes, chosen)
        axes.set_title(title)
    panels[0].set_ylabel("speed ÷ dense cuBLAS")
    figure.supxlabel(f"{rows[0]['processor']}; geometric mean over the layer shapes", fontsize=9)
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
