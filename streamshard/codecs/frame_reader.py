"""Decoding of selected frames of a video, by their index in display order.

A group of pictures (GOP) is the run of packets from one keyframe to the next. Its frames may be reordered among
themselves, but are displayed after all frames of earlier GOPs. So the sizes of the GOPs determine which GOP holds a
frame, and the timestamps of that GOP determine which of its packets.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, islice
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from streamshard.codecs.containers import check_decoded_size, iterate_packets, open_container
from streamshard.codecs.frames import FrameConverter
from streamshard.codecs.pillow import check_pixel_count
from streamshard.codecs.truncation import iterate_mp4_boxes
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

type SelectIndices = Callable[[int], Sequence[int]]
"""Returns the indices of the frames to decode, given the number of frames in the video."""

# The containers that store a display timestamp with each packet. FFmpeg guesses those of the others.
_FORMATS_WITH_TIMESTAMPS = ("mov", "matroska", "mpegts", "flv")


class _RandomAccessError(Exception):
    """The packets of a video do not map to its frames as its container says, so it must be decoded from its start."""


def read_frames(
    file: BinaryIO, select_indices: SelectIndices, transform: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """Return `transform(pixels)` for each frame of the seekable `file` whose index `select_indices` returns."""
    try:
        with open_container(file, "video") as container:
            reader = _FrameReader(container, transform)
            return reader.read_by_seeking(select_indices, reader.has_complete_index(file))
    except _RandomAccessError:
        with open_container(file, "video") as container:
            return _FrameReader(container, transform).read_sequentially(select_indices)


class _FrameReader:
    """Reads frames from the first video stream of `container`, and applies `transform` to their RGB pixels."""

    def __init__(self, container: InputContainer, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        from av.stream import Discard

        self._container = container
        self._format_name = container.format.name.partition(",")[0]
        self._stream = container.streams.video[0]
        self._codec = self._stream.cctx
        self._codec.thread_count = 1  # The loader's workers already occupy the cores.
        self._transform = transform
        self._converter: FrameConverter | None = None
        self._byte_count = 0
        self._entries: list[Any] = []
        """The entries of the container's index if it is complete, or else all packets."""
        self._is_indexed = False
        self._gop_starts: list[int] = []
        check_pixel_count(self._codec.width, self._codec.height)
        for stream in container.streams:
            if stream is not self._stream:
                stream.discard = Discard.all

    def has_complete_index(self, file: BinaryIO) -> bool:
        """Whether the header of `file` lists every packet, as that of an MP4 without fragments does."""
        if self._format_name != "mov":
            return False
        offset = file.tell()
        is_fragmented = any(name == b"moof" for name, _ in iterate_mp4_boxes(file))
        file.seek(offset)
        return not is_fragmented

    def read_by_seeking(self, select_indices: SelectIndices, is_indexed: bool) -> list[np.ndarray]:
        """Decode only the GOPs that hold the selected frames. If `is_indexed`, read only those as well."""
        # VP8 has packets that are never displayed.
        if self._format_name not in _FORMATS_WITH_TIMESTAMPS or self._codec.codec.canonical_name == "vp8":
            raise _RandomAccessError
        self._is_indexed = is_indexed
        self._entries = list(self._stream.index_entries if is_indexed else self._iterate_packets())
        self._gop_starts = [index for index, entry in enumerate(self._entries) if entry.is_keyframe]
        # An edit list hides frames that are still needed as references.
        frames_before = list(accumulate((not entry.is_discard for entry in self._entries), initial=0))
        if self._gop_starts[:1] != [0] or frames_before[-1] == 0:
            raise _RandomAccessError
        first_frame_indices = [frames_before[start] for start in self._gop_starts]
        self._gop_starts.append(len(self._entries))
        if self._starts_with_open_gop():  # Its first frames refer to a missing GOP, and the decoder drops them.
            raise _RandomAccessError

        indices = select_indices(frames_before[-1])
        pixels: dict[int, np.ndarray] = {}
        for gop, group in groupby(sorted(set(indices)), lambda index: bisect_right(first_frame_indices, index) - 1):
            gop_indices = list(group)
            ranks = [index - first_frame_indices[gop] for index in gop_indices]
            pixels.update(zip(gop_indices, self._decode_gop(gop, ranks)))
        return [pixels[index] for index in indices]

    def read_sequentially(self, select_indices: SelectIndices) -> list[np.ndarray]:
        """Decode every frame, and convert only the selected ones."""
        packets = list(self._iterate_packets())
        # Nearly always each packet is one frame. Otherwise the first pass finds the count for a second one.
        assumed_count = len(packets)
        for _ in range(2):
            if assumed_count == 0:
                raise DecodingError("its video stream has no frames")
            indices = select_indices(assumed_count)
            selected, pixels, frame_count = set(indices), {}, 0
            for frame in self._decode_packets(packets):
                if frame_count in selected:
                    pixels[frame_count] = self._convert_frame(frame)
                frame_count += 1
            if frame_count == assumed_count:
                return [pixels[index] for index in indices]
            assumed_count = frame_count
        raise DecodingError("its video stream is damaged: the number of frames differs each time it is decoded")

    def _starts_with_open_gop(self) -> bool:
        keyframe, *next_packets = islice(self._iterate_gop(0), 2)
        return any(
            packet.pts is None or keyframe.pts is None or (packet.pts < keyframe.pts and not packet.is_discard)
            for packet in next_packets
        )

    def _iterate_packets(self) -> Iterator[Packet]:
        return (packet for packet in iterate_packets(self._container, self._stream) if packet.size)

    def _iterate_gop(self, gop: int) -> Iterator[Packet]:
        start, stop = self._gop_starts[gop], self._gop_starts[gop + 1]
        if not self._is_indexed:
            yield from self._entries[start:stop]
            return
        # The index has decoding timestamps, but a seek takes a display timestamp, which is later by the reordering
        # delay. A seek to the end of the GOP therefore arrives at its keyframe, or at an earlier one.
        self._container.seek(self._entries[stop - 1].timestamp, stream=self._stream)
        keyframe_offset = self._entries[start].pos
        packets = self._iterate_packets()
        for packet in packets:
            if packet.pos == keyframe_offset:
                yield packet
                yield from islice(packets, stop - start - 1)
                return
        raise _RandomAccessError

    def _decode_gop(self, gop: int, ranks: list[int]) -> list[np.ndarray]:
        """Return the frames of the GOP `gop` whose indices within it are the ascending `ranks`."""
        packets, timestamps = self._read_through_rank(gop, ranks[-1])
        selected = [timestamps[rank] for rank in ranks]
        if selected[0] < packets[0].pts:  # The frames that precede their keyframe refer to the previous GOP.
            packets = [*self._iterate_gop(gop - 1), *packets]
        while packets[-1].pts not in selected:
            packets.pop()
        pixels = {
            frame.pts: self._convert_frame(frame)
            for frame in self._decode_packets(packets, selected)
            if frame.pts in selected
        }
        if len(pixels) != len(selected):
            raise _RandomAccessError
        return [pixels[timestamp] for timestamp in selected]

    def _read_through_rank(self, gop: int, rank: int) -> tuple[list[Any], list[int]]:
        """Return the packets of `gop` that determine its first `rank + 1` frames, and their sorted timestamps."""
        packets: list[Packet] = []
        timestamps: list[int] = []
        for packet in self._iterate_gop(gop):
            if packet.pts is None:
                raise _RandomAccessError
            packets.append(packet)
            if not packet.is_discard:
                insort(timestamps, packet.pts)
            # No packet is displayed before it is decoded, so the later ones cannot precede the frame at `rank`.
            if (
                self._is_indexed
                and len(timestamps) > rank
                and packet.dts is not None
                and packet.dts >= timestamps[rank]
            ):
                break
        if len(timestamps) <= rank:
            raise _RandomAccessError
        return packets, timestamps

    def _decode_packets(self, packets: list[Packet], selected: list[int] | None = None) -> Iterator[VideoFrame]:
        """Yield the frames of `packets`. Frames whose timestamps are not in `selected` may be omitted."""
        # In other codecs, such as HEVC with temporal layers, a frame that FFmpeg skips may still be a reference.
        can_skip = self._codec.codec.canonical_name == "h264"
        for packet in packets:
            if can_skip and selected is not None:
                self._codec.skip_frame = "DEFAULT" if packet.pts in selected else "NONREF"
            yield from self._codec.decode(packet)
        yield from self._codec.decode(None)
        self._codec.flush_buffers()

    def _convert_frame(self, frame: VideoFrame) -> np.ndarray:
        if self._converter is None:
            self._converter = FrameConverter(frame)
        pixels = self._transform(self._converter.convert_frame(frame))
        self._byte_count += pixels.nbytes
        check_decoded_size(self._byte_count)
        return pixels
