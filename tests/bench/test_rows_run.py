"""The benchmark's streamshard entries run on tiny data. No time is asserted."""

from dataclasses import replace

import pytest

from tools.bench import commands, features, formats, gpu, headline, loader, remote, report, wide
from tools.bench.consumer import time_epoch
from tools.bench.contenders import Workload, create_entry
from tools.bench.data import SMALL, write_form
from tools.bench.data_provider import DataProvider
from tools.bench.rows import FASTEST_PEER, RATE, Entry, Row, Target
from tools.bench.runner import run_row

pytestmark = pytest.mark.slow

LOCAL_ROWS = [row for section in (headline, wide, features, formats, commands, loader) for row in section.ROWS]
ROWS = LOCAL_ROWS + remote.ROWS + gpu.ROWS


class TinyDataProvider(DataProvider):
    def prepare(self, data, form):
        if not (self.root / data.get_directory(form)).exists():
            if source := data.get_source(form):
                self.prepare(*source)
            write_form(data, form, self.root)

    def provide_shards(self, entry):
        return super().provide_shards(replace(entry, data=entry.data.shrink()))


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with TinyDataProvider(tmp_path_factory.mktemp("bench")) as provider:
        yield provider


@pytest.mark.parametrize("row", LOCAL_ROWS, ids=lambda row: row.name)
def test_row_returns_the_units_of_its_targets(row, provider):
    first_entry = next(entry for entry in row.entries if entry.name == row.targets[0].name)
    if first_entry.data:
        figures = first_entry.measure(provider.provide_shards(first_entry))
    else:
        figures = first_entry.measure(None, shards=5000, world_size=8)
    assert {target.unit for target in row.targets} <= set(figures)


def test_targets_name_contenders_of_their_rows():
    for row in ROWS:
        names = {entry.name for entry in row.entries}
        assert len(names) == len(row.entries)
        assert all(target.name in names and target.against in {*names, FASTEST_PEER, None} for target in row.targets), (
            row.name
        )


def test_epoch_with_missing_sample_raises(provider):
    shards = provider.provide_shards(create_entry("streamshard", Workload(SMALL)))
    with pytest.raises(RuntimeError, match="47 samples instead of 48"):
        time_epoch(lambda _: [{"txt": b"a"}] * 47, shards)


def test_failed_contender_is_reported(provider):
    row = headline.ROWS[-1]
    pread = next(entry for entry in row.entries if entry.name == "pread")
    results = run_row(headline.__name__, row, [pread, replace(pread, name="absent")], provider, repeats=2)
    assert len(results["pread"]["runs"]) == 2 and results["pread"]["figures"][RATE] > 0
    assert "absent did not run" in report.format_table({row.name: {"results": results, "targets": []}})


@pytest.mark.parametrize(("dali", "value", "met"), [(40, 2.5, True), (80, 1.25, False), (None, None, None)])
def test_fastest_peer_target_requires_results_of_all_peers(dali, value, met):
    rates = {"streamshard": 100, "pread": 1000, "spdl": 10, "dali": dali}
    row = Row("", [Entry(name, None, None) for name in rates], [Target("streamshard", FASTEST_PEER, 2)])
    results = {name: {"figures": {RATE: rate}} if rate else {"error": "absent"} for name, rate in rates.items()}
    (verdict,) = report.evaluate_targets(row, results)
    assert (verdict["value"], verdict["met"]) == (value, met)
