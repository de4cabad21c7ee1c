"""Draw the speed-ups that `run.py --json FILE` measured: `python benchmarks/plot.py FILE OUTPUT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(results_file: str, output: str) -> None:
    results = json.loads(Path(results_file).read_text())
    speedups = [result for result in reversed(results) if result["unit"] == "x" and result["at_least"]]
    rows = range(len(speedups))
    plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "batchpact"}
    figure, axes = plt.subplots(figsize=(10, 0.22 * len(speedups) + 0.9), layout="constrained")
    for label, color, is_met in (("met", "#4878a8", True), ("missed", "#d08040", False)):
        chosen = [row for row in rows if speedups[row]["met"] == is_met]
        bars = axes.barh(chosen, [speedups[row]["value"] for row in chosen], color=color, label=label)
        axes.bar_label(bars, fmt="%.3g", label_type="center", color="white")
    axes.scatter(
        [result["at_least"] for result in speedups], rows, marker="|", s=120, c="black", label="target"
    )
    axes.set_yticks(rows, [result["work"].replace("`", "") for result in speedups])
    axes.set(xscale="log", xlabel="times as fast as the peer, checks included", xlim=(0.1, 60))
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
