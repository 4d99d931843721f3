"""Audio streams to waveforms, which are float32 arrays of shape (channels, samples)."""

import io
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from streamshard.codecs.containers import check_decoded_size, iterate_packets, open_container
from streamshard.codecs.mp3_frames import is_mp3_frame, is_partial_mp3_frame
from streamshard.codecs.truncation import AIFF, find_payload_chunk
from streamshard.errors import DecodingError

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet
    from av.container import InputContainer

# The formats whose header counts the samples. `check_not_truncated` covers those that count bytes.
_FORMATS_WITH_SAMPLE_COUNT = ("flac", "au", "nistsphere", "rf64", "mp3")
_OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)
_MAX_VORBIS_PADDING = 4096
_BYTES_PER_SAMPLE = 4


class WaveformBuilder:
    """Decodes the packets of the audio stream `stream` and joins them into one waveform."""

    def __init__(self, stream: AudioStream) -> None:
        self._stream = stream
        self._is_mp3 = stream.container.format.name == "mp3"
        self._frames: list[AudioFrame] = []
        self.byte_count = 0

    def add_packet(self, packet: Packet) -> None:
        """Decode `packet`, and add the size of its samples to `byte_count`."""
        if self._is_mp3 and packet.size and not is_mp3_frame(packet):
            return  # A tag or padding, after the last frame or between concatenated files.
        for frame in self._stream.decode(packet):
            self._frames.append(frame)
            self.byte_count += frame.samples * frame.layout.nb_channels * _BYTES_PER_SAMPLE

    def build(self) -> tuple[np.ndarray, int]:
        """Return the waveform and its sample rate. If these change in the stream, its first rate and channels apply."""
        if not self._frames:
            return np.empty((self._stream.cctx.channels, 0), np.float32), self._stream.cctx.sample_rate
        sample_rate, channel_count = self._frames[0].sample_rate, self._frames[0].layout.nb_channels
        parts = []
        for (part_rate, part_channel_count, _), frames in groupby(self._frames, _get_frame_format):
            part = _concatenate_frames(list(frames))
            if part_channel_count != channel_count:
                part = part.mean(axis=0, keepdims=True).repeat(channel_count, axis=0)
            parts.append(resample_waveform(part, part_rate, sample_rate))
        return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)), sample_rate


def _get_frame_format(frame: AudioFrame) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name


def _concatenate_frames(frames: list[AudioFrame]) -> np.ndarray:
    """Return the waveform of `frames`, which all have one format."""
    samples: np.ndarray = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    if frames[0].format.is_packed:
        samples = samples.reshape(-1, frames[0].layout.nb_channels).T
    waveform = samples.astype(np.float32, order="C", copy=False)
    if samples.dtype.kind in "iu":
        waveform /= 2 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "u":
        waveform -= 1
    return waveform


def load_waveform(data: bytes) -> tuple[np.ndarray, int]:
    """Return the waveform and the sample rate of the first audio stream in the file `data`."""
    with open_container(io.BytesIO(_fill_in_aiff_size(data)), "audio") as container:
        stream = container.streams.audio[0]
        format_name = "rf64" if data.startswith(b"RF64") else container.format.name
        ogg_codec = stream.cctx.codec.canonical_name if format_name == "ogg" else None
        declared_count = _get_declared_sample_count(container, stream)
        min_count = declared_count if format_name in _FORMATS_WITH_SAMPLE_COUNT else 0
        if format_name == "mp3":
            min_count -= stream.cctx.frame_size  # Some encoders count the frame that holds the header.
        check_decoded_size(min_count * stream.cctx.channels * _BYTES_PER_SAMPLE)

        builder = WaveformBuilder(stream)
        for packet in iterate_packets(container, stream):
            if ogg_codec == "vorbis" and declared_count and packet.has_sidedata("skip_samples"):
                # FFmpeg miscounts the final padding of a file with one audio page. It is removed below instead.
                packet = _copy_without_side_data(packet)
            builder.add_packet(packet)
            if format_name == "mp3" and declared_count and is_partial_mp3_frame(packet, stream.cctx.sample_rate):
                raise DecodingError("the file is truncated inside an MP3 frame")
            check_decoded_size(builder.byte_count)
        waveform, sample_rate = builder.build()

        sample_count = waveform.shape[1]
        if sample_count < min_count:
            raise DecodingError(f"the file is truncated: it has {sample_count:,} of {declared_count:,} samples")
        if ogg_codec == "vorbis" and 0 < sample_count - declared_count < _MAX_VORBIS_PADDING:
            return np.ascontiguousarray(waveform[:, :declared_count]), sample_rate
        if ogg_codec == "opus":
            original_rate = _get_original_opus_rate(stream)
            return resample_waveform(waveform, sample_rate, original_rate), original_rate
        return waveform, sample_rate


def _get_declared_sample_count(container: InputContainer, stream: AudioStream) -> int:
    """Return the length of `stream` according to its container, or 0 if FFmpeg has only an estimate."""
    if container.duration_estimation_method != "stream" or not stream.duration:
        return 0
    return round(float(stream.time_base) * stream.duration * stream.cctx.sample_rate)


def _copy_without_side_data(packet: Packet) -> Packet:
    import av

    return av.Packet(bytes(packet))


def _fill_in_aiff_size(data: bytes) -> bytes:
    """Return `data`, with the real size of the samples if it is an AIFF file with a placeholder there.

    FFmpeg writes such files to pipes, but rejects them as input.
    """
    chunk = find_payload_chunk(io.BytesIO(data), AIFF) if data.startswith(b"FORM") else None
    if chunk is None or chunk.size is not None:
        return data
    form_size, chunk_size = (len(data) - 8).to_bytes(4), (len(data) - chunk.start).to_bytes(4)
    return b"".join((data[:4], form_size, data[8 : chunk.start - 4], chunk_size, data[chunk.start :]))


def _get_original_opus_rate(stream: AudioStream) -> int:
    """Return the lowest Opus rate that covers the rate of the encoder's input. FFmpeg always decodes at 48 kHz."""
    input_rate = int.from_bytes((stream.cctx.extradata or b"")[12:16], "little")
    for rate in _OPUS_RATES:
        if 0 < input_rate <= rate:
            return rate
    return _OPUS_RATES[-1]


def resample_waveform(waveform: np.ndarray, old_rate: int, new_rate: int) -> np.ndarray:
    """Return `waveform` resampled from `old_rate` to `new_rate`, with ceil(samples * new_rate / old_rate) samples."""
    import av

    channel_count, old_length = waveform.shape
    if old_rate == new_rate or old_length == 0:
        return waveform
    new_length = -(-old_length * new_rate // old_rate)
    check_decoded_size(channel_count * new_length * _BYTES_PER_SAMPLE)
    # The resampler holds back the end of its input, and all of a short one, so silence follows it.
    padding = 64 * max(1, -(-old_rate // new_rate))
    interleaved = np.pad(waveform.T, ((0, padding), (0, 0))).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=f"{channel_count} channels")
    frame.sample_rate = old_rate
    resampler = av.AudioResampler(rate=new_rate, threads=1)
    resampled = _concatenate_frames(resampler.resample(frame) + resampler.resample(None))
    return np.ascontiguousarray(resampled[:, :new_length])
