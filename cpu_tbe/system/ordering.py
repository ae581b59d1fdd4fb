"""Names in the order in which people number them."""

import re


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts part-2 before part-10."""
    parts = re.split("([0-9]+)", name)
    parts[1::2] = [digits.lstrip("0") for digits in parts[1::2]]
    return [(len(part) if number % 2 else 0, part) for number, part in enumerate(parts)], name
