"""Measures a row. Its contenders alternate, each run is in a new process, and the medians are reported."""

import sys
from statistics import median

from tools.bench.child import call_in_subprocess, measure_entry
from tools.bench.environments import UnavailableError
from tools.bench.report import evaluate_targets, format_result
from tools.bench.rows import RATE

_MIN_RELATIVE_RATE = 0.6


def run_row(section, row, entries, provider, repeats, stops_early=False):
    """Return, by entry name, its `runs` and either their median `figures` or an `error`.

    With `stops_early`, a row that meets all its targets by a factor of 2 is not repeated.
    """
    results = {entry.name: {"runs": []} for entry in entries}
    for _ in range(repeats):
        for entry in entries:
            result = results[entry.name]
            try:
                result["runs"].append(
                    call_in_subprocess(
                        entry.peer, measure_entry, section, row.name, entry.name, provider.provide_shards(entry)
                    )
                )
            except UnavailableError as error:
                results[entry.name] = {"runs": result["runs"], "error": str(error)}
            else:
                units = [unit for unit in result["runs"][0] if unit != "cut"]
                result["figures"] = {unit: median(run[unit] for run in result["runs"]) for unit in units}
                result["cut"] = any(run.get("cut") for run in result["runs"])
        if stops_early and all(verdict["margin"] >= 2 for verdict in evaluate_targets(row, results)):
            break
        entries = _select_entries_to_repeat(row, entries, results)
    print(f"{row.name}: {'; '.join(format_result(*item) for item in results.items())}", file=sys.stderr, flush=True)
    return results


def _select_entries_to_repeat(row, entries, results):
    """Omit failed entries, and peers that are far slower than the fastest one unless a target names them."""
    entries = [entry for entry in entries if "error" not in results[entry.name]]
    rates = {entry.name: results[entry.name]["figures"][RATE] for entry in entries if entry.peer}
    slow_names = {name for name, rate in rates.items() if rate < _MIN_RELATIVE_RATE * max(rates.values())}
    slow_names -= {target.against for target in row.targets}
    return [entry for entry in entries if entry.name not in slow_names]
