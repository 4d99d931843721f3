"""The public names that need no torch. The `streamshard` package exports them."""

from streamshard.codecs.audio_decoder import AudioDecoder
from streamshard.codecs.decode import (
    Continue,
    Decoder,
    basichandlers,
    gzfilter,
    handle_extension,
    imagehandler,
    unpickle,
)
from streamshard.codecs.encode import numpy_dumps, torch_dumps
from streamshard.codecs.image_decoder import ImageDecoder
from streamshard.codecs.images import ImageHandler
from streamshard.codecs.media import torch_audio, torch_video
from streamshard.codecs.video_clip_decoder import VideoClipDecoder
from streamshard.errors import (
    DamagedShardError,
    DecodingError,
    MissingFieldError,
    MissingShardError,
    RankError,
    ShardError,
    StateError,
)
from streamshard.metadata.query import read_metadata
from streamshard.tar.shard_writer import ShardWriter
from streamshard.tar.writer import TarWriter
from streamshard.tasks.directory import FolderSource
from streamshard.tasks.function import FunctionSource
from streamshard.tasks.index import index
from streamshard.tasks.shards import ShardSource
from streamshard.tasks.tables import TableSource
from streamshard.tasks.verify import verify
from streamshard.tasks.write import write

__all__ = [
    "AudioDecoder",
    "Continue",
    "DamagedShardError",
    "Decoder",
    "DecodingError",
    "FolderSource",
    "FunctionSource",
    "ImageDecoder",
    "ImageHandler",
    "MissingFieldError",
    "MissingShardError",
    "RankError",
    "ShardError",
    "ShardSource",
    "ShardWriter",
    "StateError",
    "TableSource",
    "TarWriter",
    "VideoClipDecoder",
    "basichandlers",
    "gzfilter",
    "handle_extension",
    "imagehandler",
    "index",
    "numpy_dumps",
    "read_metadata",
    "torch_audio",
    "torch_dumps",
    "torch_video",
    "unpickle",
    "verify",
    "write",
]
