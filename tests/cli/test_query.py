import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.shards import write_shards


def test_query_lists_counts_and_describes_the_samples(cli):
    write_shards(".", (3, 4))
    assert "index --metadata" in cli("query .").err
    assert cli("index --metadata . --workers 1").status == 0
    assert cli("query . --where json.n>4 --columns __key__,cls").out == "__key__,cls\n000005,5\n000006,6\n"
    assert cli("query . --where cls>1 --columns txt.size --limit 1 --json").json == [{"txt.size": 6}]
    assert cli("query . --where cls>1 --count").json == 5
    assert cli("query . --schema --json").json["json.n"] == "int64"
    status, output, error = cli("query . --where label=1")
    assert (status, output) == (1, "") and "no column 'label'" in error and "json.n" in error

    pq.write_table(pa.table({"key": ["000002"], "caption": ["a,\x1b[2J"]}), "captions.parquet")
    output = cli("query . --metadata captions.parquet --where caption<>'' --columns cls,caption").out
    assert output == 'cls,caption\n2,"a,\\x1b[2J"\n'


def test_write_imports_the_metadata_function_from_the_working_directory(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_shards(".", (3,))
    Path("word_counts.py").write_text("def count(sample):\n    return {'words': len(sample['txt'].split())}\n")
    assert cli("write part-000.tar out/%d.tar --metadata-function word_counts:count --workers 1").status == 0
    assert cli("query out --where words=2 --count").json == 3
    assert "cannot be imported" in cli("index out --metadata-function word_counts:other").err
