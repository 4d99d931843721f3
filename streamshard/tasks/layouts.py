"""Deciding whether the subdirectories of a source directory are classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from itertools import combinations

from streamshard.codecs.images import IMAGE_EXTENSIONS

type SampleFields = Mapping[str, Set[str]]
"""The fields of each sample in one subdirectory, by the sample's path relative to that subdirectory."""

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|val|test|dev|eval|unlabel)(?:ing|id|idation|uation|l?ed)?(?:set|data)?(?![a-z])"
)
_FIELD_DIRECTORY = re.compile(
    r"(?:jpeg)?images?|imgs?|masks|(?:images|labels)t[rs]|labels?|ann(?:otation)?s?|imagesets|segmentation\w*|"
    r"captions?|transcripts?|texts|audios?|wavs|clips|videos|frames|rgb|depths?|gt\w*|ground_?truths?|leftimg8bit|"
    r"inputs?|outputs?|sources?|targets?|[hl]r|noisy|data|raw"
)
_MEDIA_TYPES = {
    **dict.fromkeys((*IMAGE_EXTENSIONS, "heic"), "image"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "opus", "aiff", "m4a", "aac", "wma"), "audio"),
    **dict.fromkeys(("mp4", "avi", "mov", "mpg", "webm", "wmv", "mkv"), "video"),
}
MAX_FIELD_DIRECTORY_COUNT = 8
"""A directory with more subdirectories than this is not checked for samples that span them."""


def get_split_name(name: str) -> str | None:
    """Return the dataset split, such as "train" or "val", that the file or directory `name` mentions."""
    match = _SPLIT_WORD.search(name.lower())
    return match[1] if match else None


def describe_non_class_names(names: list[str]) -> str | None:
    """Return why the subdirectory `names` are not class names, or None. One class among others may be `train`."""
    reserved_names = [name for name in names if get_split_name(name) or _FIELD_DIRECTORY.fullmatch(name.lower())]
    is_majority = 2 * len(reserved_names) > len(names)
    if is_majority or (len(reserved_names) > 1 and len(names) <= MAX_FIELD_DIRECTORY_COUNT):
        return f"{_format_names(reserved_names)} are names of dataset splits or fields"
    return None


def describe_different_file_types(fields_by_directory: Mapping[str, Set[str]]) -> str | None:
    """Return a description of two directories in `fields_by_directory` with no common file type, or None."""
    directories_by_types: dict[frozenset[str], str] = {}
    for directory, fields in fields_by_directory.items():
        extensions = (field.rpartition(".")[2] for field in fields)
        file_types = frozenset(_MEDIA_TYPES.get(extension, extension) for extension in extensions)
        directories_by_types.setdefault(file_types, directory)
    for (first_types, first), (second_types, second) in combinations(directories_by_types.items(), 2):
        if first_types.isdisjoint(second_types):
            return f"{_format_names([first, second])} contain different file types"
    return None


def describe_parallel_directories(
    directories: Mapping[str, SampleFields], max_sample_count: int, child_names: Mapping[str, Set[str]]
) -> str | None:
    """Return a description of subdirectories that repeat each other's samples or directories, or None.

    Args:
        directories: The first samples of each subdirectory.
        max_sample_count: The number of samples in the largest subdirectory.
        child_names: The names of the directories in each subdirectory.
    """
    if len(directories) == 1:
        ((directory, children),) = child_names.items()
        return f"{directory}/ is the only subdirectory and contains further ones" if len(children) > 1 else None
    for (first, first_samples), (second, second_samples) in combinations(directories.items(), 2):
        if len(child_names[first] & child_names[second]) > 1:
            return f"{_format_names([first, second])} contain subdirectories with the same names"
        shared_paths = first_samples.keys() & second_samples.keys()
        if 2 * len(shared_paths) <= min(len(first_samples), len(second_samples)):
            continue
        has_disjoint_fields = Counter(first_samples[path].isdisjoint(second_samples[path]) for path in shared_paths)
        if has_disjoint_fields[True] > has_disjoint_fields[False] or not _are_counters(shared_paths, max_sample_count):
            return f"{_format_names([first, second])} contain files with the same names"
    return None


def _are_counters(paths: Set[str], sample_count: int) -> bool:
    """Return whether `paths` are numbered up to about `sample_count`, as when each class counts from 0."""
    max_number = 2 * sample_count + 10
    matches = (re.fullmatch(r"\D*(\d{1,18})\D*", path) for path in paths)
    return len(paths) == 1 or all(match and int(match[1]) <= max_number for match in matches)


def _format_names(names: Iterable[str]) -> str:
    return " and ".join(f"{name}/" for name in list(names)[:3])
