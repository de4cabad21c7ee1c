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
    figure, axes = plt.subplots(figsize=(9, 0.27 * len(speedups) + 0.9), layout="constrained")
    bars = axes.barh(rows, [result["value"] for result in speedups], color="#4878a8", label="measured")
    axes.bar_label(bars, fmt="%.3g", padding=8)
    axes.scatter(
        [result["at_least"] for result in speedups], rows, marker="|", s=120, c="black", label="target"
    )
    axes.set_yticks(rows, [result["work"].replace("`", "") for result in speedups])
    axes.set(xscale="log", xlabel="times as fast as the peer, checks included", xlim=(0.5, 60))
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
