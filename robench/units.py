"""Numbers as this field writes them: in 255ths."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from robench.errors import UsageError

_NORMS = {"linf": "L-infinity", "l2": "L2"}


def parse_number(text: str) -> float:
    """Read 0.5, 1e-3 or 4/255."""
    top, slash, bottom = text.partition("/")
    try:
        return float(Fraction(top) / Fraction(bottom if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise UsageError(f"'{text}' is not a number such as 0.5 or 4/255.") from None


def parse_pixels(value: object, what: str) -> float:
    """Read an L-infinity size, which papers quote in 255ths and robench takes on the scale of [0, 1]."""
    number = parse_number(str(value))
    if number > 1 or (number == 1 and "/" not in str(value)):
        raise UsageError(f"{what} {value} is on pixels in [0, 1]: did you mean {number:g}/255?")
    return number


def show_number(number: float) -> str:
    """8/255 for what was written so, and else the decimal."""
    steps = round(number * 255, 2)
    is_fraction = abs(steps - number * 255) < 1e-9 and round(number, 8) != number
    return f"{steps:g}/255" if is_fraction else f"{number:.10g}"


def show_duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"


def show_budget(cell: Mapping[str, Any]) -> str:
    """What a cell's attack was allowed."""
    parts = [f"{_NORMS[cell['norm']]} epsilon {show_number(cell['eps'])}"] if "image" in cell["edits"] else []
    return " and ".join(parts + ([show_words(cell["words"])] if cell["words"] else []))


def show_words(words: str) -> str:
    return f"{words} of words" if words.endswith("%") else f"{words} word" + "s" * (words != "1")


def show_outcome(cell: Mapping[str, Any]) -> str:
    if cell["status"] != "done":
        return f"{cell['status']}. {cell['reason']}"
    stages = cell["metrics"].get("stages", {}).items()
    broke = "".join(f"; {stage} broke {each['broke']} of {each['attacked']}" for stage, each in stages)
    return f"clean {cell['clean']:.1%}, robust {cell['robust']:.1%}{broke}"


def show_cell(cell: Mapping[str, Any]) -> str:
    return ", ".join([*cell["labels"].values(), show_budget(cell), *[f"seed {cell['seed']}"] * bool(cell["seed"])])
