"""How numbers and missing values are spelled in text."""

import re

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
TRUTH_VALUES = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)|true|false", re.A)


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return len(cell) < 400 and _NUMBER.fullmatch(cell.strip().lower()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_text(cell: str) -> bool:
    """Neither a number nor a missing value."""
    return not is_number(cell) and not is_missing(cell)
