"""Any text, as pdflatex sets it with no further package."""

import re
import unicodedata

_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # After a line's \\ or a rule, these would be read as the command's own arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "‡": r"$\ddagger$",
    "†": r"$\dagger$",
    "\u00d7": r"$\times$",
    "∞": r"$\infty$",
    "\u03b5": r"$\varepsilon$",
    "\u2013": r"\textendash{}",
    "\u2014": r"\textemdash{}",
    "\u2018": "`",
    "\u2019": "'",
    "\u201c": "``",
    "\u201d": "''",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape(text: str) -> str:
    characters = unicodedata.normalize("NFC", re.sub(r"\s+", " ", text))
    return "".join(map(_character, characters)).replace("--", "-{}-").replace("--", "-{}-")


def _character(character: str) -> str:
    if character in _ESCAPES or " " <= character <= "~":
        return _ESCAPES.get(character, character)
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    letter = unicodedata.name(character, "").removeprefix("GREEK SMALL LETTER ").lower()
    if "\u03b1" <= character <= "\u03c9" and letter not in ("omicron", "final sigma"):
        return rf"$\{letter.replace('lamda', 'lambda')}$"
    return f"{{[}}U+{ord(character):04X}]"  # pdflatex would stop at a character that its fonts lack
