"""From a folder's name to the words that go into a prompt."""

import re
import unicodedata
from functools import cache

_WORDNET_ID = re.compile(r"n\d{8}(?![a-z\d])", re.IGNORECASE)


@cache
def imagenet_classes() -> dict[str, str]:
    """WordNet id -> open_clip's name for the class, in ImageNet's order."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data.imagenet_info import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def wordnet_id(folder: str) -> str | None:
    match = _WORDNET_ID.match(folder)
    return match[0].lower() if match else None


def class_name(folder: str) -> str | None:
    """`AnnualCrop`, `sea_horse`, `001.ak47` or `n01440764` in words; None for a bare id outside ImageNet."""
    if key := wordnet_id(folder):
        if key in imagenet_classes():
            return imagenet_classes()[key]
        folder = folder[len(key) :].lstrip("-_. ")
    text = unicodedata.normalize("NFC", folder)  # macOS stores accents apart from their letters
    text = re.sub(r"^\d+[._](?=[^\W\d_]{2})", "", text)
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text)
    return " ".join(text.replace("_", " ").lower().split()) or None
