"""Draws docs/speed.svg from the tables in docs/benchmarks.md, which is where the figures are kept."""

import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
_LONGEST_BAR = 3.4


def table(heading: str) -> list[list[str]]:
    """The cells of the first table under a heading, its header included."""
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition(heading)[2]
    header, _, *rows = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip(" *") for cell in row.split("|")[1:-1]] for row in (header, *rows)]


def panels() -> dict[str, dict[str, float]]:
    """How many times as fast as its peer each case is."""

    def both_passes(heading: str) -> dict[str, float]:
        return {
            f"{name}, {direction}": float(ratio)
            for name, *_, ratios in table(heading)[1:]
            for direction, ratio in zip(("forward", "backward"), ratios.split("/"), strict=True)
        }

    (_, *caches, _, _), *rows = table("### `decode`")
    decoding = {
        f"{shape}, {cache.lower()}": float(rate) / float(peer)
        for shape, *rates, _, peer in rows
        for cache, rate in zip(caches, rates, strict=True)
    }
    return {
        "Training × PyTorch's best, H200": both_passes("### `models` and `short`"),
        "Variants × FlexAttention, H200": both_passes("### `variants` and `sparse`"),
        "Decoding × cuDNN on dense tensors, H200": decoding,
    }


def draw(file: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "attnkit", "font.size": 8, "font.family": "sans-serif"}
    figure, axes = plt.subplots(1, 3, figsize=(12, 5), layout="constrained")
    for axis, (title, ratios) in zip(axes, panels().items(), strict=True):
        values = list(ratios.values())
        colours = ["#c2410c" if each >= 1 else "#94a3b8" for each in values]
        bars = axis.barh(list(ratios), [min(each, _LONGEST_BAR) for each in values], color=colours)
        axis.bar_label(bars, [f"{each:.2f}" for each in values], fontsize=7, padding=3)
        axis.axvline(1, color="#475569", linewidth=0.8)
        axis.set_title(f"{title}\nmean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}", fontsize=9)
        axis.set(xlim=(0, _LONGEST_BAR + 0.6), xticks=[1, 2, 3])
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None} | ({"Creator": None} if file.suffix == ".svg" else {}))


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
