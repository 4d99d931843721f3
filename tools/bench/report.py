"""Results as Markdown tables."""

from tools.bench.rows import FASTEST_PEER, RATE

FOOTNOTE = "Figures with no unit are samples a second. A `*` marks an epoch that was stopped at a time limit."


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_result(name, result):
    if "error" in result:
        return f"{name} did not run ({' '.join(result['error'].replace('|', ' ').split())})"
    figures = [format_number(value) + ("" if unit == RATE else f" {unit}") for unit, value in result["figures"].items()]
    return f"{name} {', '.join(figures)}" + ("\\*" if result["cut"] else "")


def evaluate_targets(row, results):
    """Return a verdict for each target whose contender ran: the comparison, its value, the bound, and whether it is
    met.
    """
    verdicts, previous_verdict = [], None
    for target in (target for target in row.targets if target.name in results):
        figures = {name: result.get("figures", {}).get(target.unit) for name, result in results.items()}
        against, value = target.against, figures[target.name]
        if against == FASTEST_PEER:
            peers = [entry.name for entry in row.entries if entry.peer]
            # The fastest peer is unknown unless all peers have a result.
            against = max(peers, key=figures.get) if all(map(figures.get, peers)) else against
        if against is not None:
            value = value / figures[against] if value is not None and figures.get(against) else None
        bound, margin = "", 0
        if target.minimum is not None:
            bound, margin = f"≥ {target.minimum:,}", (value or 0) / target.minimum
        if target.maximum is not None:
            bound, margin = f"≤ {target.maximum:,}", 0 if value is None else target.maximum / max(value, 1e-9)
        is_met = margin >= 1 if bound and value is not None else None
        comparison = f"{target.name} ÷ {against}" if against else target.name
        if target.unit != RATE:
            comparison += f", {target.unit}"
        verdict = {
            "what": comparison,
            "value": value,
            "bound": f"or {bound}" if target.alternative else bound,
            "met": is_met,
            "margin": margin,
        }
        if target.alternative and (is_met or previous_verdict["met"]):
            verdict["met"] = previous_verdict["met"] = True
        verdicts.append(previous_verdict := verdict)
    return verdicts


def format_table(rows):
    """Return the table of `rows`, which maps each row's name to its `results` and `targets`."""
    lines = ["| Work | Figures | Comparison | Result | Target | Met |", "|---|---|---|--:|--:|---|"]
    for name, row in rows.items():
        targets = row["targets"]
        cells = [
            [format_result(*item) for item in row["results"].items()],
            [target["what"] for target in targets],
            ["not measured" if target["value"] is None else format_number(target["value"]) for target in targets],
            [target["bound"] or "none" for target in targets],
            [{True: "yes", False: "**no**", None: "n/a"}[target["met"]] for target in targets],
        ]
        lines.append(f"| {name} | {' | '.join('<br>'.join(cell) for cell in cells)} |")
    return "\n".join(lines)
