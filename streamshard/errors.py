"""The errors about data. Each takes one message, so it crosses from a worker unchanged."""

import tarfile


class ShardError(Exception):
    """Base of the errors about data. The message names the shard, the key and the remedy."""


class MissingShardError(ShardError, FileNotFoundError):
    """A shard does not exist, or a pattern matches nothing."""


class DamagedShardError(ShardError, tarfile.ReadError):
    """A shard is truncated or corrupt, or is not a tar."""


class DecodingError(ShardError):
    """A member's bytes are not what its extension says."""


class MissingFieldError(ShardError, ValueError, KeyError):
    """A sample lacks a field that a stage asks for."""

    __str__ = Exception.__str__  # That of KeyError would quote the message.


class StateError(ShardError, ValueError):
    """A saved state cannot resume this loader."""


class RankError(ShardError, RuntimeError):
    """The ranks disagree, cannot take equal steps, or have waited too long for one another."""
