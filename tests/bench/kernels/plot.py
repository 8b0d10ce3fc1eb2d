"""Plots the main table of main.py's JSON output, as times relative to the bare copy."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

STYLES = {
    "kvkeep, plan": {"color": "#0b5cad", "marker": "o"},
    "kvkeep, slots": {"color": "#5aa9e6", "marker": "o", "linestyle": "--"},
    "FlashInfer": {"color": "#d9730d", "marker": "s"},
    "SGLang": {"color": "#2e8b57", "marker": "^"},
    "torch.compile": {"color": "#8e5ea2", "marker": "D", "linestyle": "none"},
}


def draw_table(axes, title, columns):
    for name, style in STYLES.items():
        points = [
            (column_index, cells[name]["us"] / cells["bare copy"]["us"])
            for column_index, cells in enumerate(columns.values())
            if name in cells
        ]
        if points:
            axes.plot(*zip(*points, strict=True), label=name, markersize=4, **style)
    axes.axhline(1, color="grey", linewidth=1, label="bare copy")
    axes.set_xticks(range(len(columns)), list(columns))
    axes.set_title(title.removesuffix(", by tokens"))
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("output_path", type=Path, help="an .svg or .png file to write")
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    if "table" not in results["sections"]:
        parser.error(f"{options.json} is from a run without the section 'table'")

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "kvkeep"})
    figure, grid = plt.subplots(2, 3, figsize=(10, 5.4), sharey=True, layout="constrained")
    for axes, table in zip(grid.T.flat, results["sections"]["table"].items(), strict=True):
        draw_table(axes, *table)
    figure.supxlabel(f"tokens, on an {results['gpu']}")
    figure.supylabel("time relative to a bare copy (lower is better)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(options.output_path, dpi=90, metadata={"Date": None})


if __name__ == "__main__":
    main()
