import json
from typing import NamedTuple

import pytest

from streamshard.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line, split at spaces, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit_request:
            status = exit_request.code
        return Result(status, *capsys.readouterr())

    return run
