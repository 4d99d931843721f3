import gzip
import math
import traceback

import pyarrow.csv
import pyarrow.parquet
import pytest

from streamshard import ShardError
from streamshard.storage.store import Storage
from streamshard.tasks.rows import TableFile
from tests.servers import HttpServer

ROWS = [{"txt": f"row {number}", "name": f"n{number}"} for number in range(500)]
NAMES = ["t.csv", "t.csv.gz", "t.parquet", "t.parquet.gz"]
TOKEN = "hush" + "hush"


@pytest.fixture
def directory(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.csv.write_csv(table, tmp_path / "t.csv")
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    for name in ("t.csv", "t.parquet"):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    return tmp_path


def read_rows(server, name, **settings):
    url = f"{server.url}/{name}?sig={TOKEN}"
    table = TableFile(url, Storage(**settings), "utf-8", None, None, False, lambda column: column == "txt")
    return [row for _, row in table.read_rows()]


@pytest.mark.parametrize("error", [503, "drop", "short"])
@pytest.mark.parametrize("name", NAMES)
def test_table_is_read_completely_despite_network_error(directory, caplog, name, error):
    with HttpServer(directory) as server:
        server.fail(error, at=500, times=2, path=name)
        assert read_rows(server, name) == ROWS
        assert not server.pending_fault_count and TOKEN not in caplog.text


@pytest.mark.parametrize("error", [403, 503, "drop"])
@pytest.mark.parametrize("name", NAMES)
def test_error_names_table_without_its_credentials(directory, caplog, name, error):
    with HttpServer(directory) as server:
        server.fail(error, at=500, times=math.inf, path=name)
        with pytest.raises(ShardError, match=name) as caught:
            read_rows(server, name, retries=0)
    assert TOKEN not in "".join([*traceback.format_exception(caught.value), caplog.text])


@pytest.mark.parametrize("name", NAMES)
def test_table_is_read_from_server_without_range_support(directory, name):
    with HttpServer(directory, ignore_range=True) as server:
        assert read_rows(server, name) == ROWS
