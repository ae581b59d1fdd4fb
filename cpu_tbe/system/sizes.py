"""Sizes as people type them."""

import re

from cpu_tbe.errors import InvalidInput, shown

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) *(?:([kmgt])(i)?)?b?")


def parse_size(text: str, what: str) -> int:
    """Bytes. GB is 10^9 and GiB is 2^30."""
    if not (found := _SIZE.fullmatch(text.strip().lower())):
        raise InvalidInput(f"{what} must be a size such as 2GB, 1.5GiB or 300MB, not {shown(text)}")
    unit: int = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return round(float(found[1]) * unit)
