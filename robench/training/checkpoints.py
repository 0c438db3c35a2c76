"""Trained vision towers as safetensors files that carry their recipe."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from robench.errors import UsageError
from robench.files import write_atomically
from robench.models import Embedder

FORMAT = 1


def save_checkpoint(path: Path, model: Embedder, recipe: dict[str, Any]) -> None:
    about = {"format": FORMAT, "recipe": recipe, "text_probe": _text_probe(model).tolist()}
    weights = {name: value.contiguous() for name, value in model.tower.state_dict().items()}
    write_atomically(path, save(weights, {"robench": json.dumps(about)}))


def load_checkpoint(path: Path, model: Embedder) -> dict[str, Any]:
    """Load every weight of `model`'s vision tower from the file, or raise. Returns the file's recipe."""
    try:
        with safe_open(path, "pt") as file:
            about = json.loads((file.metadata() or {}).get("robench", "{}"))
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError, ValueError) as error:
        raise UsageError(f"{path} is not a whole safetensors file, as `robench train` writes: {error}") from error
    if about.get("format", FORMAT) > FORMAT:
        raise UsageError(f"{path} was written by a newer robench. Upgrade to read it.")

    current = model.tower.state_dict()
    expected, given = ({name: value.shape for name, value in each.items()} for each in (current, weights))
    if misfits := sorted({name for name, _ in expected.items() ^ given.items()}):
        raise UsageError(
            f"{path} does not fit this model's vision tower: {len(misfits)} tensors are missing, extra or of "
            f"another shape, such as {misfits[0]}."
        )
    # Towers of one architecture all fit each other, but each goes with only the text tower it was tuned against.
    if "text_probe" in about and torch.dist(torch.tensor(about["text_probe"]), _text_probe(model)) > 1e-2:
        raise UsageError(f"{path} was tuned from the model {about['recipe']['model']}, which this one is not.")
    if all(torch.equal(value.cpu().to(weights[name].dtype), weights[name]) for name, value in current.items()):
        raise UsageError(f"{path} holds the undefended model's own weights.")
    model.tower.load_state_dict(weights)
    return about.get("recipe", {})


def _text_probe(model: Embedder) -> torch.Tensor:
    return model.encode_text(["a photo"])[0].cpu()
