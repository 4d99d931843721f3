"""The header of an MP3 frame. FFmpeg passes tags to its decoder, and decodes a partial frame without an error."""

from collections.abc import Buffer

_SYNC_WORD = 0x7FF
_MPEG1_KILOBIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def is_mp3_frame(packet: Buffer) -> bool:
    """Whether `packet` starts with the sync word of a frame, and so is not a tag or padding."""
    return int.from_bytes(memoryview(packet)[:2]) >> 5 == _SYNC_WORD


def is_partial_mp3_frame(packet: Buffer, sample_rate: int) -> bool:
    """Whether `packet` is a Layer III frame at `sample_rate` that is shorter than its header declares."""
    data = memoryview(packet)
    if len(data) < 4 or not is_mp3_frame(data) or data[1] >> 1 & 0b11 != 0b01:
        return False
    is_mpeg1 = data[1] >> 3 & 0b11 == 0b11
    kilobit_rates, sample_count = (_MPEG1_KILOBIT_RATES, 1152) if is_mpeg1 else (_MPEG2_KILOBIT_RATES, 576)
    bytes_per_second = kilobit_rates[data[2] >> 4] * 1000 // 8
    return len(data) < bytes_per_second * sample_count // sample_rate
