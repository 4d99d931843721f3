import pickle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

import streamshard as ss
from tests.loader.resuming import check_resumes_at_every_step
from tests.metadata.data import SHARD_SIZES, create_sample, select_numbers, write_samples
from tests.shards import write_shards

CONDITIONS = {
    "cls < 5 OR cls = 37": lambda n: n < 5 or n == 37,
    "json.lang = 'de' AND json.source.year >= 2008": lambda n: n % 3 == 1 and n % 10 >= 8,
    "\"json.lang\" IN ('en', 'fr') -- a comment": lambda n: n % 3 != 1,
    "JSON.Score > 0.9": lambda n: n > 90 and n % 4,
    "NOT json.score > 0.1": lambda n: n <= 10 and n % 4,
    "json.score IS NULL;": lambda n: n % 4 == 0,
    "words BETWEEN 2 AND 3 AND upper(json.lang) <> 'json.lang; DROP'": lambda n: n % 7 in (1, 2),
    "__key__ LIKE '%7' AND __url__ LIKE '%part-003.tar'": lambda n: n % 10 == 7 and n > 37,
    "len(list_filter([3, 4], lambda x: x = cls)) > 0": lambda n: n in (3, 4),
    "true": lambda n: True,
}


@pytest.mark.parametrize("where", CONDITIONS)
def test_where_selects_the_matching_samples(urls, where):
    expected = list(filter(CONDITIONS[where], range(100)))
    assert select_numbers(urls, where) == expected
    assert ss.read_metadata(urls, ["cls"], where=where)["cls"].to_pylist() == expected


def test_the_result_does_not_depend_on_the_batches_of_rows(urls, monkeypatch):
    table = pa.table({"key": [f"{n:06d}" for n in range(100)], "double": range(0, 200, 2)})
    monkeypatch.setattr("streamshard.metadata.dataset._BATCH_ROW_COUNT", 8)
    assert select_numbers(urls, '"double" = 2 * cls AND cls % 37 = 0', metadata=table) == [0, 37, 74]


def test_ranks_get_each_matching_sample_once_with_an_exact_length(urls):
    numbers = []
    for rank in range(3):
        dataset = ss.WebDataset(urls, where="json.lang = 'en'", rank=rank, world_size=3)
        loader = ss.WebLoader(dataset.shuffle(10).decode().to_tuple("cls"), 4)
        batches = [labels.tolist() for (labels,) in loader]
        assert len(loader) == len(batches) == 3
        numbers += [number for batch in batches for number in batch]
    assert sorted(numbers) == list(range(0, 100, 3))


def test_excluded_samples_are_not_read(tmp_path):
    path = write_samples(tmp_path / "a.tar", [{"cls": n, "bin": bytes([65 + n]) * 9000} for n in range(9)])
    ss.index(path, metadata=True, workers=1)
    path.write_bytes(path.read_bytes().replace(b"B" * 9000, b"?" * 9000))
    assert select_numbers(path, "cls <> 1") == [0, *range(2, 9)]
    with pytest.raises(ss.ShardError):
        select_numbers(path, "cls <> 2")


def test_workers_do_not_evaluate_the_condition_again(tmp_path):
    paths = write_shards(tmp_path, SHARD_SIZES, sample_factory=create_sample)
    ss.index(paths, metadata=True, workers=1)
    dataset = ss.WebDataset(paths, where="cls % 10 = 0", subset=range(50)).shuffle(5).decode().to_tuple("cls")
    for path in paths:
        Path(path + ".ssmeta").unlink()
    for loader in (ss.WebLoader(dataset, 2, num_workers=1), DataLoader(pickle.loads(pickle.dumps(dataset)), 2)):
        assert sorted(number for (labels,) in loader for number in labels.tolist()) == [0, 10, 20, 30, 40]


def test_datasets_from_one_shard_list_keep_their_own_conditions(urls):
    shard_list = ss.ShardList(urls, shuffle=False)
    assert [select_numbers(shard_list, f"cls = {number}") for number in (3, 4)] == [[3], [4]]
    assert [select_numbers(shard_list, "cls < 9", subset=[number, 50]) for number in (3, 4)] == [[3], [4]]


def test_a_state_resumes_only_with_the_same_samples(urls):
    def create_loader(where="cls < 12"):
        return ss.WebLoader(ss.WebDataset(urls, where=where).shuffle(5).decode().to_tuple("cls"), 4)

    check_resumes_at_every_step(create_loader)
    state = create_loader().state_dict()
    create_loader("json.number <= 11").load_state_dict(state)
    for where in ("cls < 13", "cls BETWEEN 1 AND 12", None):
        with pytest.raises(ss.StateError):
            create_loader(where).load_state_dict(state)


def test_where_is_never_ignored(urls):
    shard_list = ss.ShardList(urls, where="cls = 1")
    datasets = [
        lambda: shard_list,
        lambda: ss.DataPipeline(shard_list, lambda shards: shards, ss.tarfile_to_samples()),
        lambda: ss.WebDataset(urls, where="cls = 1", resampled=True),
        lambda: ss.WebDataset(urls, where="cls = 1", select_files=bool),
        lambda: ss.WebDataset(shard_list, nodesplitter=lambda shards: shards),
    ]
    for create_dataset in datasets:
        with pytest.raises((ValueError, ss.ShardError), match="where"):
            next(iter(create_dataset()))


def test_an_unknown_column_lists_the_columns(urls):
    message = r"no column 'json.language'. Its columns are: __key__, __url__, cls, .*json.lang, .*words\."
    with pytest.raises(ValueError, match=message):
        ss.WebDataset(urls, where="json.language = 'en'")
    with pytest.raises(ValueError, match=message):
        ss.read_metadata(urls, ["json.language"])


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "invalid"),
        ("cls >", "invalid"),
        ("json.lang > 3", "VARCHAR"),
        ("cls IN (SELECT * FROM 'labels.csv')", "subquery"),
        ("EXISTS (FROM read_text('labels.csv'))", "subquery"),
        ("read_text('labels.csv') IS NULL", "table function"),
        ("true; COPY (SELECT 1) TO 'copy.csv'", "invalid"),
        ("true; SELECT 1", "one condition"),
        ("true UNION SELECT * FROM 'labels.csv'", "one condition"),
        ("true LIMIT 3", "one condition"),
        ("cls > avg(cls)", "aggregate"),
        ("row_number() OVER () < 3", "window"),
        ("random() < 0.5", "differ between ranks"),
        ("epoch(now()) > cls", "differ between ranks"),
    ],
)
def test_a_condition_can_use_only_the_columns_of_its_row(urls, tmp_path, monkeypatch, where, message):
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("cls\n1\n")
    with pytest.raises(ValueError, match=message):
        ss.WebDataset(urls, where=where)
    assert [path.name for path in tmp_path.iterdir()] == ["labels.csv"]


def test_img2dataset_tables_join_by_key_without_stored_metadata(tmp_path):
    write_shards(tmp_path, (4, 4), sample_factory=create_sample)
    # The rows are in download order, and include failed downloads, which have no sample.
    pq.write_table(
        pa.table({"key": ["000003", "000900", "000001"], "similarity": [0.3, 0.9, 0.1]}), tmp_path / "0.parquet"
    )
    pq.write_table(pa.table({"key": ["000007", "000004"], "similarity": [0.7, float("nan")]}), tmp_path / "1.parquet")
    for tables in (tmp_path, f"{tmp_path}/*.parquet", f"{tmp_path}/{{0..1}}.parquet", tmp_path.glob("*.parquet")):
        assert select_numbers(tmp_path, "similarity > 0.2", metadata=tables) == [3, 7]
    assert select_numbers(tmp_path, "similarity IS NULL", metadata=tmp_path) == [0, 2, 4, 5, 6]


def test_several_tables_and_stored_columns_combine(urls):
    scores = pa.table({"__key__": ["000005", "000006", "000050"], "info": [{"Score": 1}, {"Score": 2}, {"Score": 3}]})
    labels = pa.table({"key": [50, 6, 5], "cls": [1, 1, 0], "CLS": [4, 5, 6]})
    where = "info.score > 1 AND cls = 1 AND CLS < 6 AND json.lang = 'fr'"
    assert select_numbers(urls, where, metadata=[scores, labels]) == [50]
    assert ss.read_metadata(urls, metadata=labels)["cls"].to_pylist()[4:8] == [None, 0, 1, None]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"name": ["000001"], "score": [1]}, "no column '__key__' or 'key'.*name, score"),
        ({"key": ["000001", "000001"], "score": [1, 2]}, "several rows for the key '000001'"),
        ({"key": ["000001.jpg"], "score": [1]}, "keys such as .'000001.jpg'.*'000000'"),
    ],
)
def test_a_table_that_cannot_be_joined_is_an_error(urls, columns, message):
    with pytest.raises(ss.ShardError, match=message):
        ss.WebDataset(urls, where="score > 0", metadata=pa.table(columns))
