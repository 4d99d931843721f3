"""Whether a DataLoader that Accelerate has prepared is going to split what a dataset yields.

`GradientState` lists the prepared loaders whose iteration has begun. They stay listed during the body of the training
loop and after a `break`, when other datasets must still split themselves. Accelerate has no hook or state for the time
within its `next`, so the call stack decides that.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from streamshard.children import get_parent_value, pass_to_children
from streamshard.integrations.call_stack import iterate_callers

_LOADER_MODULE = "accelerate.data_loader"


def _get_splitting_loaders() -> list[Any]:
    """Return the prepared loaders in progress that divide one stream of samples among the ranks."""
    if _LOADER_MODULE not in sys.modules:
        return []
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    from accelerate.state import GradientState

    return [
        loader
        for loader in GradientState().dataloader_references
        if loader is not None
        and isinstance(
            loader.dataset, IterableDataset if type(loader) is DataLoaderDispatcher else IterableDatasetShard
        )
    ]


def _is_called_by_prepared_loader() -> bool:
    if get_parent_value("accelerate"):
        return True
    if not (loaders := _get_splitting_loaders()):
        return False
    if (info := get_worker_info()) is not None and any(loader.dataset is info.dataset for loader in loaders):
        return True
    return any(caller is loader for caller in iterate_callers(_LOADER_MODULE) for loader in loaders)


def is_split_by_accelerate(dataset: Any, find_datasets: Callable[[Any], list[Any]], has_explicit_rank: bool) -> bool:
    """Return whether a prepared loader receives the samples of `dataset`, whose iteration is beginning.

    `find_datasets` returns the streamshard datasets that an iterable is or wraps. With `has_explicit_rank`, the user
    has decided the case that cannot be detected.
    """
    if _is_called_by_prepared_loader():
        return True
    if threading.current_thread() is threading.main_thread():
        return False
    # A wrapper may read in a thread, whose stack does not show the prepared loader.
    wrapped_datasets = [find_datasets(loader.dataset) for loader in _get_splitting_loaders()]
    if any(wrapped is dataset for datasets in wrapped_datasets for wrapped in datasets):
        return True
    if not all(wrapped_datasets) and not has_explicit_rank:
        raise RuntimeError(
            "A thread iterates this dataset while a DataLoader that Accelerate has prepared is in progress, and it is "
            "not known whether Accelerate splits its samples. If it does, pass rank=0, world_size=1 to the dataset. If "
            "not, pass rank=accelerator.process_index, world_size=accelerator.num_processes."
        )
    return False


def create_double_split_error(cause: str) -> RuntimeError:
    return RuntimeError(
        f"Accelerate would split this data again, and most of it would be lost: {cause}. Use a WebLoader in place of "
        "the DataLoader, because `prepare` passes it through."
    )


def reject_rebuilt_loader(samples: Any) -> Any:
    raise RuntimeError(
        "A DataLoader was rebuilt from the attributes of a WebLoader, as accelerate.skip_first_batches does, and would "
        "yield other batches. To resume, save loader.state_dict() and call loader.load_state_dict(state). Under "
        "transformers, use streamshard.integrations.transformers.StreamingTrainer."
    )


pass_to_children("accelerate", _is_called_by_prepared_loader)
