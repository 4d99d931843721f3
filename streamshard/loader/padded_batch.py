"""A dict batch under tail="pad"."""

from typing import Any

PADDING_KEY = "__pad__"


class PaddedBatch(dict[str, Any]):
    """`batch["__pad__"]` marks the repeated samples. It is not among the keys, so `model(**batch)` works."""

    _padding: Any = None

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._padding

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key == PADDING_KEY and self._padding is not None)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default


def hide_padding_key(batch: Any) -> Any:
    if type(batch) is not dict or PADDING_KEY not in batch:
        return batch
    padded = PaddedBatch(batch)
    padded._padding = padded.pop(PADDING_KEY)
    return padded
