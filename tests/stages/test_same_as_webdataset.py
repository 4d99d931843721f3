"""Generated, deterministic pipelines yield the same values and types under streamshard and webdataset."""

import io

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from PIL import Image

import streamshard
from tests.shards import write_shards

pytestmark = pytest.mark.filterwarnings("ignore:.*with_length")


def create_all_format_sample(n):
    image_file = io.BytesIO()
    Image.new("RGB", (3, 2), (n, 2 * n, 7)).save(image_file, "PNG")
    return {
        "__key__": f"folder/{n:03d}",
        "cls": n,
        "txt": f"größe {n}",
        "json": {"n": n, "half": n / 2, "odd": n % 2 == 1, "tags": ["a", str(n)]},
        "npy": np.full((2, 3), n, np.float32),
        "one.npy": np.array(n, np.int16),
        "pth": torch.tensor([n, 1]),
        "png": image_file.getvalue(),
        "note.txt.gz": "packed",
        "bin": bytes([n]),
        "left.cls" if n % 3 else "right.cls": n % 5,
    }


@pytest.fixture(scope="module")
def urls_by_format(tmp_path_factory):
    formats = {"indexed": {}, "unindexed": {"indexed": False}, "compressed": {"suffix": ".tar.gz"}}
    return {
        name: write_shards(
            tmp_path_factory.mktemp(name), (9, 1, 0, 7), sample_factory=create_all_format_sample, **options
        )
        for name, options in formats.items()
    }


def is_absent_key(name, value):
    """webdataset's `map` gives a sample without a key the key None, which cannot be collated."""
    return name == "__key__" and (value is None or (isinstance(value, list) and value[0] is None))


def to_comparable(value):
    """Return a representation that compares equal only for the same values of the same types."""
    if isinstance(value, dict):
        return type(value), {name: to_comparable(part) for name, part in value.items() if not is_absent_key(name, part)}
    if isinstance(value, (list, tuple)):
        return type(value), [to_comparable(part) for part in value]
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return type(value), str(value.dtype), tuple(value.shape), value.tolist()
    return type(value), (value.mode, value.size, value.tobytes()) if isinstance(value, Image.Image) else value


def create_call(name, *args, **kwargs):
    return name, args, kwargs


def remove_local_path(sample):
    sample.pop("__local_path__", None)
    return sample


def drop_multiples_of_three(sample):
    return sample if int(sample["cls"]) % 3 else None


def fail_on_multiples_of_four(value):
    return 1 // (int(value) % 4)


def yield_every_other(samples):
    for index, sample in enumerate(samples):
        if index % 2 == 0:
            yield sample


def skip_error(error):
    return True


def stop_on_error(error):
    return False


FIELDS = ["cls", "txt", "json", "npy", "one.npy", "pth", "png", "note.txt.gz", "bin", "__key__", "__url__", "side"]
VALUE_FUNCTIONS = st.sampled_from(
    [None, repr, callable, lambda value: (1, 2.5), lambda value: np.float32(1), lambda value: 0.5]
)
SIZES = st.integers(1, 6)
GENERIC_CALLS = st.one_of(
    st.builds(create_call, st.just("slice"), st.integers(0, 1), st.sampled_from([None, 5, 99]), st.integers(1, 2)),
    st.just(create_call("compose", yield_every_other)),
    st.just(create_call("map", lambda sample: sample)),
)
DICT_CALLS = st.sampled_from(
    [
        create_call("select", lambda sample: int(sample["cls"]) != 4),
        create_call("map", drop_multiples_of_three),
        create_call("map", lambda sample: {**sample, "__key__": "lost", "new": 1.5}),
        create_call("map", lambda sample: fail_on_multiples_of_four(sample["cls"]) * 0 or sample, handler=skip_error),
        create_call("map", lambda sample: sample if int(sample["cls"]) < 12 else 1 // 0, handler=stop_on_error),
        create_call("map_dict", txt=len, handler=skip_error),
        create_call("map_dict", bin=repr),
        create_call("rename", png="jpg;png", extra="txt", txt="txt"),
    ]
)
DECODE_CALLS = st.sampled_from(
    [create_call("decode", *modes) for modes in ([], ["rgb8"], ["l"], ["torchrgb"], ["torchrgba8"], ["pil"])]
    + [
        create_call("decode", only="cls npy"),
        create_call("decode", lambda key, data: len(data) if key == ".bin" else None),
    ]
)


@st.composite
def generate_pipelines(draw):
    calls = draw(st.lists(DECODE_CALLS, max_size=1)) + [create_call("rename", side="left.cls;right.cls")]
    calls += draw(st.lists(DICT_CALLS | GENERIC_CALLS, max_size=3))
    fields = draw(st.lists(st.sampled_from(FIELDS), min_size=1, max_size=4))
    shape = draw(st.sampled_from(["dict", "fewer", "tuple", "words"]))
    if shape == "fewer":
        calls.append(create_call("rename", keep=False, **{f"f{n}": field for n, field in enumerate(fields)}))
    elif shape != "dict":
        calls.append(create_call("to_tuple", *(fields if shape == "tuple" else [" ".join(f"no;{f}" for f in fields)])))
        calls += [
            create_call("map_tuple", *functions) for functions in draw(st.lists(st.lists(VALUE_FUNCTIONS), max_size=1))
        ]
    calls += draw(st.lists(GENERIC_CALLS, max_size=1))
    batch = create_call("batched", draw(SIZES), partial=draw(st.booleans()))
    regroupings = [
        [],
        [batch],
        [batch, create_call("unbatched")],
        [batch, create_call("unbatched"), create_call("batched", draw(SIZES))],
        [create_call("listed", draw(SIZES))],
        [create_call("listed", draw(SIZES)), create_call("unlisted")],
        [create_call("batched", draw(SIZES), collation_fn=len)],
    ]
    calls += draw(st.sampled_from(regroupings)) + draw(st.lists(GENERIC_CALLS, max_size=1))
    loops = [
        create_call("repeat", 2),
        create_call("repeat", 3, 20),
        create_call("with_epoch", draw(st.integers(1, 40))),
    ]
    return calls + draw(st.lists(st.sampled_from(loops), max_size=1))


def build_dataset(library, urls, calls, is_list_style):
    if is_list_style:
        head = library.SimpleShardList(urls), library.split_by_worker, library.tarfile_to_samples()
        dataset = library.FluidWrapper(library.DataPipeline(*head))
    else:
        dataset = library.WebDataset(urls, shardshuffle=False)
    if library is webdataset:
        dataset = dataset.map(remove_local_path)
    for name, args, kwargs in calls:
        drops_option = {"drops": True} if library is streamshard and args == (drop_multiples_of_three,) else {}
        dataset = getattr(dataset, name)(*args, **kwargs, **drops_option)
    return dataset


def assert_same_results(create_iterable):
    try:
        expected = to_comparable(list(create_iterable(webdataset)))
    except TypeError, RuntimeError, AssertionError:  # torch cannot collate these samples.
        reject()
    assume(expected[1])
    assert to_comparable(list(create_iterable(streamshard))) == expected


SHARD_FORMATS = st.sampled_from(["indexed", "unindexed", "compressed"])


@settings(max_examples=100)
@given(calls=generate_pipelines(), shard_format=SHARD_FORMATS, is_list_style=st.booleans())
def test_datasets_match_webdataset(urls_by_format, calls, shard_format, is_list_style):
    assert_same_results(lambda library: build_dataset(library, urls_by_format[shard_format], calls, is_list_style))


LOADER_CALLS = [
    [],
    [create_call("slice", 3)],
    [create_call("compose", yield_every_other)],
    [create_call("with_epoch", 4)],
    [create_call("listed", 2)],
]


@settings(max_examples=100)
@given(
    calls=generate_pipelines(), shard_format=SHARD_FORMATS, size=st.none() | SIZES, drop=st.booleans(), data=st.data()
)
def test_loaders_match_webdataset(urls_by_format, calls, shard_format, size, drop, data):
    names = [name for name, _, _ in calls]
    flat_batches = size and "to_tuple" in names and not {"batched", "listed", "map_tuple"} & set(names)
    flat_batches = flat_batches and "json" not in str(calls)  # webdataset cannot unbatch nested batches.
    # The rebatcher applies `drop_last` itself, so it drops fewer samples than webdataset does.
    rebatched = [[create_call("unbatched")]] + [[create_call("unbatched"), create_call("batched", 4)]] * (not drop)
    loader_calls = data.draw(st.sampled_from(LOADER_CALLS + rebatched * bool(flat_batches)))
    # A loader that loops over step-bounded epochs advances, whereas webdataset repeats the first.
    assume(not (loader_calls == [create_call("with_epoch", 4)] and {"with_epoch", "repeat"} & set(names)))

    def create_iterable(library):
        dataset = build_dataset(library, urls_by_format[shard_format], calls, is_list_style=False)
        loader = library.WebLoader(dataset, batch_size=size, drop_last=drop and size is not None)
        for name, args, kwargs in loader_calls:
            loader = getattr(loader, name)(*args, **kwargs)
        return loader

    assert_same_results(create_iterable)
