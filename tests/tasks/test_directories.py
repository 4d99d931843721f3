import json
import os

import pytest

from streamshard.tasks.directory import FolderSource
from streamshard.tasks.write import write
from tests.tasks.data import create_files, create_tar, read_directory, read_samples


def write_and_read(tmp_path, files, **settings):
    result = write(FolderSource(create_files(tmp_path / "in", files), **settings), tmp_path / "out/t-%d.tar", workers=1)
    samples = read_samples(tmp_path / "out")
    return result, {key: {f: v.decode(errors="surrogateescape") for f, v in s.items()} for key, s in samples.items()}


def test_files_are_grouped_by_stem_despite_dots(tmp_path):
    files = [
        "7.jpg",
        "7.seg.png",
        "a.v1.2.jpg",
        "a.v1.2.txt",
        "a.v1.3.JPG",
        "a_v1_3.jpg",
        "scan.nii.gz",
        "caf\udce9.jpg",
    ]
    assert write_and_read(tmp_path, files)[1] == {
        "7": {"jpg": "7.jpg", "seg.png": "7.seg.png"},
        "a_v1_2": {"jpg": "a.v1.2.jpg", "txt": "a.v1.2.txt"},
        "a_v1_3_": {"jpg": "a.v1.3.JPG"},
        "a_v1_3": {"jpg": "a_v1_3.jpg"},
        "scan": {"nii.gz": "scan.nii.gz"},
        "caf\udce9": {"jpg": "caf\udce9.jpg"},
    }


def test_first_dot_groups_files_without_a_common_plain_stem(tmp_path):
    _, samples = write_and_read(tmp_path, ["7.left.jpg", "7.right.jpg"], first_dot=True)
    assert samples == {"7": {"left.jpg": "7.left.jpg", "right.jpg": "7.right.jpg"}}


def test_subfolders_are_classes_in_sorted_order_even_when_empty(tmp_path):
    (tmp_path / "in/bird").mkdir(parents=True)
    _, samples = write_and_read(tmp_path, ["dog/1.jpg", "cat/1.jpg", "cat/more.x/2.jpg", "éland/1.jpg"])
    classes = {key: sample["cls"] for key, sample in samples.items()}
    assert classes == {"cat/1": "1", "cat/more.x/2": "1", "dog/1": "2", "éland/1": "3"}
    assert json.loads((tmp_path / "out/t.classes.json").read_text()) == ["bird", "cat", "dog", "éland"]


def test_system_files_are_skipped_silently_and_other_files_are_reported(tmp_path):
    system_files = [".DS_Store", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/._1.jpg"]
    reported_files = ["labels.csv", "a/Makefile", "a/.hidden.jpg", "README.md"]
    create_files(tmp_path / "in", ["a/1.jpg"])
    os.symlink("nowhere", tmp_path / "in/a/broken.jpg")
    os.symlink("..", tmp_path / "in/a/loop")
    os.mkfifo(tmp_path / "in/a/fifo.jpg")
    result, samples = write_and_read(tmp_path, ["b/1.jpg", *system_files, *reported_files])
    assert sorted(samples) == ["a/1", "b/1"] and result.classes == ["a", "b"]
    reported = {name for names in result.left_out.values() for name in names}
    assert reported == {*reported_files, "a/broken.jpg", "a/loop/", "a/fifo.jpg"}


def test_field_directories_are_not_classes(tmp_path):
    files = ["images/1.png", "images/2.png", "labels/1.txt", "labels/2.txt", "masks/1.png"]
    with pytest.raises(ValueError, match="--subfolders"):
        write_and_read(tmp_path, files)
    assert write_and_read(tmp_path, files, subfolders="fields")[1] == {
        "1": {"images.png": "images/1.png", "masks.png": "masks/1.png", "txt": "labels/1.txt"},
        "2": {"images.png": "images/2.png", "txt": "labels/2.txt"},
    }


def test_files_beside_a_subdirectory_require_subfolders_option(tmp_path):
    files = ["1.jpg", "2.jpg", "old/3.jpg"]
    with pytest.raises(ValueError, match="both directly inside and in subfolders"):
        write_and_read(tmp_path, files)
    assert write_and_read(tmp_path, files, subfolders="plain")[1] == {name[:-4]: {"jpg": name} for name in files}


@pytest.mark.parametrize(
    ("files", "message"), [(["1.jpg", "1.JPG"], "same field"), (["a/1.cls", "a/1.jpg", "b/2.jpg"], "gives the class")]
)
def test_two_values_for_one_field_are_rejected(tmp_path, files, message):
    with pytest.raises(ValueError, match=f"{files[0]}.*: .*{message}"):
        write_and_read(tmp_path, files)


def test_cls_files_take_precedence_over_directories(tmp_path):
    result, samples = write_and_read(tmp_path, {"a/1.cls": "7", "b/2.cls": "9"})
    assert samples == {"a/1": {"cls": "7"}, "b/2": {"cls": "9"}} and result.classes is None


@pytest.mark.parametrize("pattern", ["t-%d.tar", "shards/t-%d.tar"])
def test_output_inside_source_directory_is_not_read_as_input(tmp_path, pattern):
    create_files(tmp_path, ["a/1.jpg", "b/1.jpg"])
    result = write(tmp_path, tmp_path / pattern, workers=1)
    before = read_directory(tmp_path)
    assert write(tmp_path, tmp_path / pattern, workers=1, overwrite=True) == result
    assert read_directory(tmp_path) == before and result.classes == ["a", "b"] and not result.left_out


def test_directory_with_tar_and_images_requires_from_option(tmp_path):
    create_tar(create_files(tmp_path / "in", ["1.jpg"]) / "backup.tar", {"a.txt": b""})
    with pytest.raises(ValueError, match="--from"):
        write(tmp_path / "in", tmp_path / "t-%d.tar")


def test_output_is_independent_of_worker_count_for_small_and_large_files(tmp_path):
    sizes = [0, 1, 512, 513, 4096, 4097, 70_000]
    files = {f"c{n % 3}/{n}.{end}": bytes([n]) * sizes[(n + len(end)) % 7] for n in range(150) for end in ("a", "bb")}
    # One task reads 8,192 samples, so these need a second task.
    files |= {f"c3/x{n}.{end}": b"" for n in range(8100) for end in ("a", "bb")}
    write(create_files(tmp_path / "in", files), tmp_path / "one/t-%d.tar", workers=1)

    write(tmp_path / "in", tmp_path / "many/t-%d.tar", workers=2)
    assert read_directory(tmp_path / "many") == read_directory(tmp_path / "one")
    samples = read_samples(tmp_path / "many")
    assert {f"{key}.{end}": sample[end] for key, sample in samples.items() for end in ("a", "bb")} == files
