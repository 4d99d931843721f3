"""Several changes to a repository on the Hugging Face Hub as one commit. The Hub limits the commits in an hour."""

import contextlib
import shutil
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import IO, Any, NamedTuple

from streamshard.storage.retry import call_with_retries
from streamshard.storage.urls import redact_url


def is_hub_repository_url(url: str) -> bool:
    """Return whether `url` is in a Hub repository. The Hub's buckets have no commits."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/") and "::" not in url


class _Change(NamedTuple):
    options: Mapping[str, Any]
    local_path: str | None  # None for a deletion.


class CommitBatch(contextlib.ExitStack):
    """Pending uploads and deletions. The last change to a URL wins. Leaving the context deletes temporary files."""

    def __init__(self) -> None:
        super().__init__()
        self._changes: dict[str, _Change] = {}

    def add_upload(self, url: str, options: Mapping[str, Any], file: IO[bytes]) -> None:
        """Schedule the upload of `file` to `url` with the storage `options`."""
        # huggingface_hub uploads through Xet only from a path.
        copy = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.seek(0)
        shutil.copyfileobj(file, copy)
        copy.flush()
        self._changes[url] = _Change(options, copy.name)

    def add_deletion(self, url: str, options: Mapping[str, Any]) -> None:
        """Schedule the deletion of the existing file `url` with the storage `options`."""
        self._changes[url] = _Change(options, None)

    def discard_change(self, url: str) -> None:
        """Cancel the pending change to `url`, if there is one."""
        self._changes.pop(url, None)

    def commit(self, retries: int) -> None:
        """Create one commit in each changed repository. A failed commit is retried up to `retries` times."""
        repositories: dict[object, dict[str, _Change]] = {}
        for url, change in self._changes.items():
            resolved = call_with_retries(partial(_resolve_path, url, change.options), redact_url(url), retries)
            repository = (resolved.repo_type, resolved.repo_id, resolved.revision)
            repositories.setdefault(repository, {})[url] = change
        for changes in repositories.values():
            call_with_retries(partial(_create_commit, changes), redact_url(next(iter(changes))), retries)


def _resolve_path(url: str, options: Mapping[str, Any]) -> Any:
    from streamshard.storage.filesystems import open_filesystem

    with open_filesystem(url, options) as (filesystem, path):
        return filesystem.resolve_path(path)


def _create_commit(changes: dict[str, _Change]) -> None:
    from streamshard.storage.filesystems import open_filesystem

    first_url, first_change = next(iter(changes.items()))
    with open_filesystem(first_url, first_change.options) as (filesystem, _):
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        operations: list[Any] = []
        for url, change in changes.items():
            path_in_repo = filesystem.resolve_path(url).path_in_repo
            if change.local_path is None:
                operations.append(CommitOperationDelete(path_in_repo, is_folder=False))
            else:
                operations.append(CommitOperationAdd(path_in_repo, change.local_path))
        first = filesystem.resolve_path(first_url)
        other_files = f" and {len(changes) - 1} more" if len(changes) > 1 else ""
        HfApi(endpoint=filesystem.endpoint, token=filesystem.token).create_commit(
            first.repo_id,
            operations,
            commit_message=f"Update {first.path_in_repo}{other_files}",
            repo_type=first.repo_type,
            revision=first.revision,
        )
        for url in changes:
            filesystem.invalidate_cache(url)
