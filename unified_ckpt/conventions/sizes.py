"""Sizes as Transformers writes them, such as "500MB" or "2GiB"."""

import re

SHARD_SIZE = "5GB"  # of an exported model's files, as in DeepSpeed's zero_to_fp32.py


def parse_size(text: str) -> int:
    """In bytes. Raises a ValueError unless the text is a size of one byte or more."""
    match = re.fullmatch(r"\s*(?P<number>\d+(\.\d+)?)\s*((?P<unit>[kmgt])(?P<binary>i)?)?b?\s*", text.lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size")
    power = "kmgt".index(match["unit"]) + 1 if match["unit"] else 0
    size = int(float(match["number"]) * (1024 if match["binary"] else 1000) ** power)
    if size < 1:
        raise ValueError(f"{text!r} is less than a byte")
    return size
