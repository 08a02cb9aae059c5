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
    training, variants = {}, {}
    for shape, *rates in table("### `forward` and `backward`, in TFLOP/s")[1:]:
        causal = [float(each.split("/")[1]) for each in rates]
        *_, length, head_dim = shape.split(", ")
        for direction, first in (("forward", 0), ("backward", 3)):
            training[f"{length} × {head_dim}, {direction}"] = causal[first] / max(causal[first + 1 : first + 3])
    for name, *rates in zip(*(row[1:-1] for row in table("### `variants`, in TFLOP/s")), strict=True):
        for direction, first in (("forward", 0), ("backward", 2)):
            variants[f"{name.split()[0]}, {direction}"] = float(rates[first]) / float(rates[first + 1])
    serving = {step: float(peer) / float(ours) for step, ours, peer, *_ in table("### `serving`")[1:] if peer}
    for heads, tokens, _, ours, peer, _ in table("### `latent`")[1:]:
        if peer:
            serving[f"Latent, {heads} heads, {tokens} new"] = float(peer) / float(ours)
    return {"Causal training × cuDNN": training, "Variants × FlexAttention": variants, "Serving × FA3": serving}


def draw(file: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "attnkit", "font.size": 8, "font.family": "sans-serif"}
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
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
