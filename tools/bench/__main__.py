"""Compare the speed of streamshard with that of its peers.

    python -m tools.bench                                   # everything that needs no GPU
    python -m tools.bench headline remote                   # sections
    python -m tools.bench "small decoded" --only streamshard --repeats 1

A filter is a section name, or words that must all occur in a row's section and name. Peers are installed and data is
created under .bench/ on first use. Linux only.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from tools.bench import report
from tools.bench.data_provider import DataProvider
from tools.bench.environments import BENCH_DIRECTORY, REQUIREMENTS, ROOT, get_child_environment
from tools.bench.runner import run_row

SECTIONS = ("headline", "wide", "features", "formats", "commands", "loader", "remote")
OPTIONAL_SECTIONS = ("gpu",)
"""Sections that run only when a filter names them."""
PROGRAM_SECTIONS = ("write", "domain")
"""Sections that are separate programs, and print their own tables."""
SECTION_NAMES = SECTIONS + OPTIONAL_SECTIONS + PROGRAM_SECTIONS


def _split_words(text):
    return set(re.findall(r"\w+", text.lower()))


def _is_row_selected(filters, section, row):
    """Return whether `row` is selected. A filter that is a section name selects only that section."""
    words = _split_words(f"{section} {row.name}")
    if section in OPTIONAL_SECTIONS:
        return any(section in _split_words(f) and _split_words(f) <= words for f in filters)
    return not filters or any(f == section if f in SECTION_NAMES else _split_words(f) <= words for f in filters)


def _is_entry_selected(name_filters, entry):
    return not name_filters or any(f"={entry.name}" == name or entry.name.startswith(name) for name in name_filters)


def _describe_machine():
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    peers = ", ".join(packages[0].replace("==", " ") for packages in REQUIREMENTS.values())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0]}, {memory:.0f} GiB, "
        f"Python {platform.python_version()}, torch {version('torch')}; {peers}."
    )


def _run_program(name):
    command = [sys.executable, "-m", f"tools.bench.{name}"]
    process = subprocess.run(command, cwd=ROOT, env=get_child_environment(), stdout=subprocess.PIPE, text=True)
    text = process.stdout.strip()
    text = text if "\n|-" in text else f"```\n{text}\n```"
    if process.returncode:
        text += f"\n\nThis section failed, with exit status {process.returncode}."
    return text


def main():
    parser = argparse.ArgumentParser(
        "python -m tools.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("filters", nargs="*", metavar="FILTER", help=f"{', '.join(SECTION_NAMES)}, or words")
    parser.add_argument("--only", action="append", metavar="NAME", help="a prefix of contender names, or =NAME")
    parser.add_argument("--repeats", type=int, help="default: 5, or 1 for a non-headline row at twice its targets")
    parser.add_argument("--out", type=Path, help="a directory for results.md, results.json and a chart of each section")
    parser.add_argument("--list", action="store_true", help="show the rows and their contenders, and measure nothing")
    parser.add_argument("--prepare", action="store_true", help="only create the data, and the peers that write it")
    options = parser.parse_args()
    selected_rows = [
        (section, row, entries)
        for section in SECTIONS + OPTIONAL_SECTIONS
        for row in import_module(f"tools.bench.{section}").ROWS
        if _is_row_selected(options.filters, section, row)
        and (entries := [e for e in row.entries if _is_entry_selected(options.only, e)])
    ]
    programs = [name for name in PROGRAM_SECTIONS if name in options.filters or not (options.filters or options.only)]
    if not selected_rows and not programs:
        parser.error("no row matches; --list shows them all")
    if options.list:
        for section, row, entries in selected_rows:
            print(f"{section}: {row.name} [{', '.join(entry.name for entry in entries)}]")
        return
    if options.prepare:
        for entry in (entry for *_, entries in selected_rows for entry in entries if entry.data):
            DataProvider(BENCH_DIRECTORY / "data").prepare(entry.data, entry.form)
        return
    sections = {}
    with DataProvider(BENCH_DIRECTORY / "data") as provider:
        for section, row, entries in selected_rows:
            stops_early = options.repeats is None and section != "headline"
            results = run_row(f"tools.bench.{section}", row, entries, provider, options.repeats or 5, stops_early)
            sections.setdefault(section, {})[row.name] = {
                "results": results,
                "targets": report.evaluate_targets(row, results),
            }
    program_outputs = {name: _run_program(name) for name in programs}
    texts = {section: report.format_table(rows) for section, rows in sections.items()} | program_outputs
    text = "\n\n".join(
        [_describe_machine(), *(f"## {name}\n\n{body}" for name, body in texts.items()), report.FOOTNOTE]
    )
    print(text)
    if options.out:
        from tools.bench.chart import save_chart

        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.md").write_text(text + "\n")
        (options.out / "results.json").write_text(
            json.dumps({"machine": _describe_machine(), **sections, **program_outputs}, indent=1)
        )
        for section, rows in sections.items():
            save_chart(rows, options.out / f"{section}.png")


if __name__ == "__main__":
    main()
