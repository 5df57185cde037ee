"""Draws docs/speed.svg from the speed-ups in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
PEERS = {
    r"tp\.\w+\.[fb]wd": "OpenEquivariance",
    r"attn\.tri.*": "trifast",
    r"nufft\..*": "cuFINUFFT, tuned",
    r"gather\.\w+": "Triton",
}


def speed_ups() -> dict[str, float]:
    """Return the rows of each table that goes workload, time, peer's time, speed-up."""
    row = r"^\| `([\w.]+)` \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|"
    found = re.findall(row, (DOCS / "performance.md").read_text(), re.MULTILINE)
    return {name: float(ratio) for name, ratio in found}


def main() -> None:
    """Write the file, with the same bytes for the same figures."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure = Figure((10, 3.4), layout="constrained")
    axes, ratios = figure.subplots(), speed_ups()
    for pattern, peer in PEERS.items():
        names = [name for name in ratios if re.fullmatch(pattern, name)]
        bars = axes.bar(names, [ratios[name] for name in names], label=f"over {peer}")
        axes.bar_label(bars, fmt="%.1f")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_ylabel("Speed-up on an H100")
    axes.set_xticks(axes.get_xticks(), axes.get_xticklabels(), rotation=40, ha="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
