"""webdataset's names and stages in our pipelines, and ours in its."""

import inspect
import io
import multiprocessing
import random
from functools import partial

import pytest
import webdataset
from torch.utils.data import DataLoader

import streamshard as wds
from tests.shards import collect_batches, collect_labels, flatten
from tests.stages.pipelines import ALL_LABELS, SharedEpochShuffle, assert_resumes, load_labels, run_as_each_rank


def test_every_public_name_of_webdataset_resolves():
    names = [name for name in dir(webdataset) if not name.startswith("_")]
    assert len(names) > 60
    assert [name for name in names if not hasattr(wds, name)] == []
    assert wds.filters is webdataset.filters and wds.gopen is webdataset.gopen
    assert not hasattr(wds, "no_such_name")


CLASSES = "WebDataset SimpleShardList ResampledShards detshuffle RandomMix RoundRobin Decoder TarWriter ShardWriter"
FILTERS = "shuffle batched map map_dict map_tuple rename select to_tuple rsample"
METHODS = [
    name
    for kind in (webdataset.compat.FluidInterface, webdataset.DataPipeline)
    for name in vars(kind)
    if name[0] != "_"
]


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def test_every_keyword_of_webdataset_is_taken():
    pairs = [(getattr(wds, name), keywords(getattr(webdataset, name))) for name in CLASSES.split()]
    pairs += [(getattr(wds, name), keywords(getattr(webdataset, name).f)[1:]) for name in FILTERS.split()]
    pairs += [
        (getattr(wds.WebDataset, name), keywords(getattr(webdataset.WebDataset, name)))
        for name in set(METHODS) - {"invoke", "iterator1"}
    ]
    for ours, names in pairs:
        inspect.signature(ours).bind_partial(**dict.fromkeys(names))


def test_the_rarely_used_names_work_in_our_pipelines(indexed):
    log = io.StringIO()
    dataset = wds.DataPipeline(
        wds.shardspec(indexed[1]),
        wds.non_empty,
        wds.tarfile_samples,
        wds.info(n=1, stream=log),
        wds.associate({"000131": {"extra.txt": b"more"}}),
        wds.xdecode(("*.cls", lambda stream: int(stream.read())), must_decode=False),
        wds.Cached(),
        wds.rename_keys(label="cls", words="*txt", duplicate_is_error=False),
        wds.extract_keys("*label", "*words"),
    )
    assert list(dataset) == list(dataset) == [(n, f"text {n}") for n in range(131, 138)]
    assert "000131" in log.getvalue()
    mock = wds.DataPipeline(wds.MockDataset({"n": 1}, 3), wds.map_dict(n=lambda n: n + 1))
    assert [sample["n"] for sample in mock] == [2, 3, 4]  # It yields the same dict again, as under webdataset.
    assert len(list(wds.repeatedly(wds.WebLoader(dataset, batch_size=4), nbatches=5))) == 5
    assert list(wds.with_epoch(range(3), 5)) == [0, 1, 2, 0, 1]
    assert len(wds.with_length(dataset, 9)) == 9
    with wds.gopen(indexed[1]) as stream:
        assert stream.read(6) == b"000131"


@pytest.mark.parametrize("library", [wds, webdataset])
def test_list_pipelines_of_either_library_get_the_fast_reader(indexed, library, monkeypatch):
    def loader():
        dataset = wds.DataPipeline(
            library.SimpleShardList(indexed),
            library.detshuffle(100, seed=3),
            library.split_by_node,
            library.split_by_worker,
            library.tarfile_to_samples(handler=library.reraise_exception),
            library.shuffle(bufsize=50, initial=10, rng=random.Random()),
            library.decode(),
            library.to_tuple("cls", "txt"),
            library.batched(20),
        )
        return wds.WebLoader(dataset, batch_size=None)

    assert run_as_each_rank(monkeypatch, lambda: len(loader())) == [17, 17]
    shares = run_as_each_rank(monkeypatch, lambda: collect_batches(loader()))
    assert list(map(len, shares)) == [17, 17] and sorted(flatten(flatten(shares))) == ALL_LABELS
    assert_resumes(loader)


@pytest.mark.parametrize("library", [wds, webdataset])
def test_single_node_only_means_the_default_split(indexed, library, monkeypatch):
    chained = wds.WebDataset(indexed, nodesplitter=library.single_node_only)
    listed = wds.DataPipeline(wds.SimpleShardList(indexed), library.single_node_only, wds.tarfile_to_samples())
    for dataset in (chained, listed):
        shares = run_as_each_rank(monkeypatch, partial(collect_labels, dataset))
        assert list(map(len, shares)) == [321, 320] and sorted(flatten(shares)) == ALL_LABELS


def test_webdatasets_decoders_and_handlers_run_in_our_stages(indexed):
    length = webdataset.handle_extension("txt", len)
    dataset = wds.WebDataset(indexed[1], handler=webdataset.warn_and_continue)
    for decoded in (dataset.decode(length), dataset.map(webdataset.Decoder([length]))):
        assert next(iter(decoded.to_tuple("cls txt json"))) == (131, 8, {"n": 131})
    assert sorted(load_labels(webdataset.WebDataset(indexed, shardshuffle=False))) == ALL_LABELS


def noisy(sample):
    return {**sample, "noise": random.random()}


def test_our_stages_run_in_webdatasets_pipeline(unindexed, monkeypatch):
    def run():
        shards = [wds.SimpleShardList(unindexed), wds.detshuffle(100), wds.split_by_node, wds.split_by_worker]
        samples = [wds.tarfile_to_samples(), wds.shuffle(20), wds.decode(), wds.map(noisy), wds.to_tuple("cls noise")]
        own = SharedEpochShuffle(multiprocessing.Value("i", 0))
        dataset = webdataset.DataPipeline(*shards, *samples, own, wds.batched(8), wds.unbatched())
        loader = DataLoader(dataset, batch_size=None, num_workers=2)
        return [[(int(n), float(noise)) for n, noise in loader] for _ in range(2)]

    first, second = map(flatten, zip(*run_as_each_rank(monkeypatch, run)))
    assert sorted(n for n, _ in first) == sorted(n for n, _ in second) == ALL_LABELS
    assert len({noise for _, noise in first + second}) == 2 * 641


def test_our_resampled_shards_draw_anew_in_webdatasets_pipeline(unindexed):
    dataset = webdataset.DataPipeline(wds.ResampledShards(unindexed, nshards=20))
    loader = DataLoader(dataset, batch_size=None, num_workers=2)
    first, second = list(loader), list(loader)
    assert first != second and first[::2] != first[1::2]
