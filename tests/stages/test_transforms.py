import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data._utils.collate import default_collate_fn_map

import streamshard as ss
from tests.shards import collect_batches, collect_labels, flatten, write_shards


def create_dataset(*samples):
    return ss.FluidWrapper(list(samples))


def test_chained_methods_do_not_modify_the_original(indexed):
    dataset = ss.WebDataset(indexed[1])
    changed = [dataset.slice(2), dataset.copy().with_epoch(3), dataset.copy().repeat(2), dataset.shuffle(0), dataset]
    assert [len(list(derived)) for derived in changed] == [2, 3, 14, 7, 7]


def test_with_epoch_repeat_and_with_length_change_their_object(indexed):
    dataset = ss.WebDataset(indexed[1])
    assert dataset.repeat(2) is dataset and len(list(dataset)) == 14
    dataset.with_epoch(3).with_length(3)
    assert len(list(dataset)) == len(dataset) == 3


def test_map_keeps_the_key_and_drops_on_none():
    mapped = create_dataset({"__key__": "a", "n": 1}, {"__key__": "b", "n": 0}).map(
        lambda s: {"m": 1} if s["n"] else None
    )
    assert list(mapped) == [{"m": 1, "__key__": "a"}]


def test_dropping_map_requires_drops_if_the_loader_counts_steps(indexed):
    def keep_odd(sample):
        return sample if int(sample["cls"]) % 2 else None

    with pytest.raises(ss.ShardError, match=r"map\(keep_odd\) returned None for '000000'.*drops=True"):
        list(ss.WebLoader(ss.WebDataset(indexed).map(keep_odd), batch_size=4))
    assert (
        len(flatten(collect_batches(ss.WebLoader(ss.WebDataset(indexed).map(keep_odd, drops=True), batch_size=4))))
        == 320
    )


def test_fields_are_renamed_mapped_and_selected():
    dataset = create_dataset({"jpg": 1, "cls": 2}, {"png": 3, "cls": 4})
    assert list(dataset.rename(image="jpg;png")) == [{"image": 1, "cls": 2}, {"image": 3, "cls": 4}]
    assert list(dataset.rename(keep=False, y=["no", "cls"]).map_dict(y=str)) == [{"y": "2"}, {"y": "4"}]
    assert list(dataset.to_tuple("jpg;png cls").map_tuple(None, str, str)) == [(1, "2"), (3, "4")]
    assert list(dataset.to_tuple("jpg", missing_is_error=False)) == [(1,), (None,)]


@pytest.mark.parametrize("stage", [ss.to_tuple("jpg;png"), ss.rename(a="jpg;png"), ss.map_dict(jpg=len)])
def test_missing_field_error_names_the_sample_and_its_fields(indexed, stage):
    with pytest.raises(ss.MissingFieldError, match=r"'000000' of .*part-000.tar has no jpg.*'cls'"):
        list(ss.WebDataset(indexed).compose(stage))


def test_none_in_a_tuple_raises_by_default():
    with pytest.raises(ss.MissingFieldError, match="none_is_error"):
        list(create_dataset({"a": None}).to_tuple("a"))
    assert list(create_dataset({"a": None}).to_tuple("a", none_is_error=False)) == [(None,)]


@pytest.mark.parametrize("bounds", [(0,), (5,), (3, 600), (2, None, 7), (700, None), (9, 4), (None,), (510, 515, 2)])
def test_slice_is_islice(indexed, bounds):
    assert collect_labels(ss.WebDataset(indexed).slice(*bounds)) == list(range(641))[slice(*bounds)]


def test_rsample_selects_a_new_fraction_in_each_epoch(indexed):
    dataset = ss.WebDataset(indexed).rsample(0.25)
    first, second = collect_labels(dataset), collect_labels(dataset)
    dataset.set_epoch(0)
    assert 120 < len(first) < 200 and first != second and collect_labels(dataset) == first


@pytest.mark.parametrize(
    "create_stage",
    [
        lambda: ss.rsample(2),
        lambda: ss.slice(-1),
        lambda: ss.batched(0),
        lambda: ss.batched(2.5),
        lambda: ss.shuffle(9, max_bytes=0),
        lambda: ss.packed(0),
        lambda: ss.bucketed(0),
    ],
)
def test_constructors_reject_invalid_settings(create_stage):
    with pytest.raises(ValueError):
        create_stage()


def test_batched_stacks_arrays_and_unbatched_reverses_it():
    samples = [(n, np.full(2, n), torch.tensor([n]), str(n)) for n in range(5)]
    (ints, arrays, tensors, texts), _, last = create_dataset(*samples).batched(2)
    assert (ints.tolist(), arrays.shape, tensors.tolist(), texts) == ([0, 1], (2, 2), [[0], [1]], ["0", "1"])
    assert last[3] == ["4"]
    assert [text for *_, text in create_dataset(*samples).batched(2, partial=False).unbatched()] == ["0", "1", "2", "3"]
    assert list(create_dataset(1, 2, 3).listed(2)) == [[1, 2], [3]]
    assert list(create_dataset([1, 2], [], [3]).unlisted()) == [1, 2, 3]


def test_batching_and_unbatching_errors_name_the_cause():
    with pytest.raises(ValueError, match="shapes"):
        list(create_dataset((np.zeros(1),), (np.zeros(2),)).batched(2))
    with pytest.raises(ValueError, match="same fields"):
        list(create_dataset({"a": 1}, {"b": 1}).batched(2))
    with pytest.raises(ValueError, match="one length"):
        list(create_dataset(([1], [1, 2])).unbatched())


@pytest.mark.parametrize("settings", [{"drop_last": True}, {"tail": "drop"}])
def test_short_batch_is_dropped_before_the_loader_stages(settings):
    loader = ss.WebLoader(create_dataset(*range(5)), batch_size=2, **settings).select(lambda batch: True)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_flat_map_yields_any_number_of_samples(indexed):
    dataset = ss.WebDataset(indexed).decode().flat_map(lambda sample: [sample] * (sample["cls"] % 3))
    actual = flatten(collect_batches(ss.WebLoader(dataset, batch_size=7, num_workers=2)))
    assert Counter(actual) == {n: n % 3 for n in range(641) if n % 3}
    with pytest.raises(TypeError, match="list or an iterator"):
        list(create_dataset({}).flat_map(dict))


def test_flat_map_can_unbatch(indexed):
    dataset = ss.WebDataset(indexed).decode().to_tuple("cls").batched(10).flat_map(lambda batch: batch[0].tolist())
    assert sorted(ss.WebLoader(dataset, batch_size=None, num_workers=2)) == list(range(641))


def test_shuffle_after_flat_map_separates_the_children(indexed):
    actual = collect_labels(ss.WebDataset(indexed).flat_map(lambda sample: [sample] * 2).shuffle(500))
    assert len(actual) == 1282 and np.mean(np.diff(actual) == 0) < 0.05


def fail_on_two_labels(value):
    if (value["cls"] if isinstance(value, dict) else value) in (b"133", b"135"):
        raise ValueError("invalid label")
    return value


FAILING_STAGES = {
    "map": lambda dataset, handler: dataset.map(fail_on_two_labels, handler),
    "map_dict": lambda dataset, handler: dataset.map_dict(cls=fail_on_two_labels, handler=handler),
    "map_tuple": lambda dataset, handler: dataset.to_tuple("cls").map_tuple(fail_on_two_labels, handler=handler),
    "flat_map": lambda dataset, handler: dataset.flat_map(lambda sample: [fail_on_two_labels(sample)], handler),
    "select": lambda dataset, handler: dataset.select(fail_on_two_labels, handler),
    "decode": lambda dataset, handler: dataset.decode(lambda key, data: fail_on_two_labels(data), handler=handler),
}


@pytest.mark.parametrize("library", [ss, webdataset])
@pytest.mark.parametrize("stage", FAILING_STAGES)
def test_handlers_skip_stop_warn_or_raise(indexed, stage, library):
    def read_with_handler(name):
        loader = ss.WebLoader(FAILING_STAGES[stage](ss.WebDataset(indexed[1]), getattr(library, name)), batch_size=None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return (
                len(list(loader)),
                sum("invalid label" in str(w.message) for w in caught),
                loader.stats().skipped.total(),
            )

    assert read_with_handler("ignore_and_continue") == (5, 0, 2) and read_with_handler("warn_and_continue") == (5, 2, 2)
    assert read_with_handler("ignore_and_stop")[:2] == (2, 0) and read_with_handler("warn_and_stop")[:2] == (2, 1)
    with pytest.raises((ValueError, ss.DecodingError), match="invalid label"):
        read_with_handler("reraise_exception")


def test_any_callable_is_a_handler(indexed):
    errors = []
    assert collect_labels(ss.WebDataset(indexed[1]).map(fail_on_two_labels, errors.append)) == [131, 132]
    assert [str(error) for error in errors] == ["invalid label"]


def test_one_invalid_member_skips_only_its_sample(tmp_path):
    urls = write_shards(tmp_path, [50], sample_factory=lambda n: {"__key__": str(n), "cls": "x" if n == 20 else n})
    assert collect_labels(ss.WebDataset(urls).decode(handler=ss.ignore_and_continue)) == [*range(20), *range(21, 50)]
    actual = []
    with pytest.raises(ss.DecodingError, match=r"20\.cls in .*part-000"):
        actual.extend(ss.WebDataset(urls).decode())
    assert len(actual) == 20


def test_pipeline_that_drops_all_samples_raises(indexed):
    with pytest.raises(ss.ShardError, match=r"select\(<lambda>\) dropped 641"):
        list(ss.WebDataset(indexed).select(lambda sample: False))
    assert list(ss.WebDataset(indexed, empty_check=False).select(lambda sample: False)) == []


@pytest.mark.parametrize("batch_size", [16, 64, 256])
def test_first_batch_processes_no_sample_of_the_second(tmp_path, batch_size):
    calls = []
    dataset = ss.WebDataset(write_shards(tmp_path, [600])).map(lambda sample: calls.append(1) or bytes(150_000))
    assert len(next(iter(dataset.batched(batch_size)))) == len(calls) == batch_size


def test_loader_collates_mixed_and_registered_types_like_torch(monkeypatch):
    samples = [(np.ones(3, "i8"), 1.5), (np.ones(3, "f4"), 2.5)]
    assert [column.dtype for column in next(iter(ss.WebLoader(iter(samples), 2)))] == [torch.float32, torch.float64]
    monkeypatch.setitem(default_collate_fn_map, float, lambda values, **_: torch.tensor(values, dtype=torch.half))
    assert next(iter(ss.WebLoader(iter(samples), 2)))[1].dtype is torch.half


def test_max_bytes_counts_object_attributes():
    pulled = []
    clips = (SimpleNamespace(number=pulled.append(n), frames=bytes(1 << 22)) for n in range(30))
    shuffled = ss.FluidWrapper(clips).shuffle(30, max_bytes=2e7)
    assert max(len(pulled) - emitted_count for emitted_count, _ in enumerate(shuffled)) == 5
