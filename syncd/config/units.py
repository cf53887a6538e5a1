"""Durations, sizes and counts, as people type and read them."""

import math
import re

KIB = 1024
MIB = 1024 * KIB

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60,
            "h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800,
            "week": 604800}  # fmt: skip
_NUMBER = r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)"
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]*)\s*")
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?))?b?")
_PER_SECOND = re.compile(r"(?i)\s*/\s*s(ec)?$|(?<=b)ps$")
_BITS = re.compile(r"(?i:bits?(/s(ec)?)?)$|bps$")
_BITS_OR_BYTES = re.compile(r"[KMGT]b\s*(/|$)")


def parse_duration(value: object) -> float:
    """Seconds from 30, "30s", "5 min" or "1h30m"."""
    text = str(value).strip().lower()
    parts = _DURATION_PART.findall(text)
    units = [unit if unit in _SECONDS else unit.removesuffix("s") for _, unit in parts]
    is_ambiguous = len(parts) > 1 and "" in units
    if parts and not is_ambiguous and not _DURATION_PART.sub("", text):
        seconds = sum(
            float(number) * _SECONDS.get(unit, math.inf)
            for (number, _), unit in zip(parts, units, strict=True)
        )
        if math.isfinite(seconds):
            return seconds
    raise ValueError("give a duration such as 30, 30s, 5m or 1h30m")


def parse_size(value: object) -> int:
    """Bytes from 1024, "50MB" (powers of 1000) or "2 GiB" (powers of 1024)."""
    found = _SIZE.fullmatch(str(value).strip().lower())
    if not found or not math.isfinite(float(found[1])):
        raise ValueError("give a size such as 500MB or 2GiB")
    power = "kmgt".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def parse_rate(value: object) -> int:
    """Bytes a second from "50MB/s" or "50MB", or from the bits of "400Mbit/s" or "400Mbps"."""
    text = str(value).strip()
    size, in_bits = _BITS.subn("", text)
    remedy = "give a rate such as 50MB/s, or in bits 400Mbit/s"
    if _BITS_OR_BYTES.search(text):
        raise ValueError(remedy)
    try:
        return parse_size(_PER_SECOND.sub("", size)) // (8 if in_bits else 1)
    except ValueError:
        raise ValueError(remedy) from None


def format_duration(seconds: float) -> str:
    """Exact, and as `parse_duration` reads it."""
    unit = next((u for u in "dhm" if seconds and seconds % _SECONDS[u] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.12g}{unit}"


def format_age(seconds: float) -> str:
    """Rounded down to the largest unit of which there are two."""
    unit = next((u for u in ("d", "h", "min") if seconds >= 2 * _SECONDS[u]), "s")
    return f"{max(0, int(seconds // _SECONDS[unit]))} {unit} ago"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
