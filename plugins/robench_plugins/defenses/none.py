"""The baseline."""

from robench.models import Embedder


def none(model: Embedder) -> Embedder:
    return model
