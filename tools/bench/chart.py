"""Draws the results of a section as a chart, with a panel of bars for each row."""

from matplotlib.figure import Figure

from tools.bench.report import format_number
from tools.bench.rows import PEERS

_STREAMSHARD_COLOR, _PEER_COLOR, _BASELINE_COLOR = "#1f6fb2", "#9aa3ab", "#e0b04c"


def save_chart(rows, path):
    panels = {
        name: measured
        for name, row in rows.items()
        if (
            measured := {
                contender: result["figures"] for contender, result in row["results"].items() if "figures" in result
            }
        )
    }
    if not panels:
        return
    column_count, bar_count = min(len(panels), 2), max(map(len, panels.values()))
    line_count = -(-len(panels) // column_count)
    figure = Figure(figsize=(6 * column_count, line_count * (0.55 + 0.2 * bar_count)), layout="constrained")
    for panel_number, (name, figures) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(line_count, column_count, panel_number)
        unit = next(iter(next(iter(figures.values()))))
        values = [values_by_unit[unit] for values_by_unit in figures.values()]
        colors = [
            _STREAMSHARD_COLOR
            if "streamshard" in contender
            else _PEER_COLOR
            if contender.startswith(PEERS)
            else _BASELINE_COLOR
            for contender in figures
        ]
        axes.bar_label(
            axes.barh(list(figures), values, color=colors), map(format_number, values), padding=3, fontsize=8
        )
        axes.set_title(f"{name} ({unit})", loc="left", fontsize=9, fontweight="bold")
        axes.set(xticks=[], ylim=(bar_count - 0.5, -0.5), xmargin=0.18, frame_on=False)
        axes.tick_params(length=0, labelsize=8)
    figure.savefig(path, dpi=130)
