"""Loading open_clip models: with their weights, their activation and their preprocessing, or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from open_clip.transform import PreprocessCfg, image_transform_v2
from torch import Tensor, nn
from torchvision.transforms import Compose

from robench.errors import UsageError, as_bad_input, suggest
from robench.files import cache_dir
from robench.models.embedder import Embedder, Tower

_TEXT_BATCH = 256
_FOLDERS = ("hf-hub:", "local-dir:")


def check_name(name: str) -> None:
    """Refuse a name that does not say which weights to load, before any work is spent."""
    if name.startswith(_FOLDERS):
        return
    architecture, _, tag = name.partition("/")
    if architecture not in open_clip.list_models():
        known = {f"{architecture}/{tag}" for architecture, tag in open_clip.list_pretrained()}
        hint = suggest(name, known)
        hint = "" if hint.startswith("Known") else f" {hint}"
        raise UsageError(
            f"Unknown model '{name}'.{hint} Name one from `robench list models`, an open_clip "
            "ARCHITECTURE/TAG such as ViT-B-32/openai, hf-hub:ID or local-dir:FOLDER."
        )
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if not (tag and open_clip.get_pretrained_cfg(architecture, tag)):
        raise UsageError(f"'{name}' names no weights: write {architecture}/TAG. {suggest(tag, tags)}")


def load_open_clip(name: str) -> Embedder:
    """Load ARCHITECTURE/TAG, hf-hub:ID or local-dir:FOLDER."""
    check_name(name)
    if name.startswith(_FOLDERS):
        architecture, tag, pretrained = name, None, {"hf_hub": name.removeprefix("hf-hub:")}
    else:
        architecture, _, tag = name.partition("/")
        pretrained = open_clip.get_pretrained_cfg(architecture, tag)
    with as_bad_input(f"The model '{name}' does not load."):
        downloads = None if name.startswith("local-dir:") else _download_dir(pretrained.get("hf_hub", ""))
        clip = open_clip.create_model(
            architecture,
            tag,
            # open_clip only warns when it runs QuickGELU weights, such as OpenAI's, with plain GELU.
            force_quick_gelu=bool(pretrained.get("quick_gelu")),
            require_pretrained=True,
            cache_dir=downloads,
        )
        return from_open_clip(clip, open_clip.get_tokenizer(architecture, cache_dir=downloads))


def from_open_clip(clip: Any, tokenizer: Callable[[list[str]], Tensor]) -> Embedder:
    """Wrap a model made by `open_clip.create_model`. The wrapper takes the model over."""
    config = PreprocessCfg(**clip.visual.preprocess_cfg)
    tower = Tower(clip.visual, config.mean, config.std)
    del clip.visual  # the rest is the text tower
    # The last three steps convert to RGB, to a tensor and normalise: the reader and the tower do those.
    resize = Compose(image_transform_v2(config, is_train=False).transforms[:-3])
    scale = clip.logit_scale.exp().item()
    model = Embedder(tower, _TextTower(clip, tokenizer), logit_scale=scale, resize=resize)
    return model.eval().requires_grad_(False)


def _download_dir(repository: str) -> str | None:
    """robench's cache, unless the weights are already in Hugging Face's."""
    repository = "/".join(repository.split("/")[:2])
    names = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
    if repository and any(isinstance(try_to_load_from_cache(repository, name), str) for name in names):
        return None
    return str(cache_dir() / "downloads")


class _TextTower(nn.Module):
    """Encodes each list of prompts once for all defenses, which share it."""

    def __init__(self, clip: Any, tokenizer: Callable[[list[str]], Tensor]) -> None:
        super().__init__()
        self.clip, self.tokenizer = clip, tokenizer
        self._encoded: dict[tuple[object, ...], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be given other weights, so it starts with nothing remembered."""
        return super().__getstate__() | {"_encoded": {}}

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> Tensor:
        weight = self.clip.logit_scale
        key = (weight.device, weight.dtype, *texts)
        if key not in self._encoded:
            tokens = self.tokenizer(list(texts)).to(weight.device)
            embeddings = torch.cat([self._encode(chunk) for chunk in tokens.split(_TEXT_BATCH)])
            self._encoded[key] = F.normalize(embeddings, dim=-1)
        return self._encoded[key].clone()

    def _encode(self, tokens: Tensor) -> Tensor:
        clip = self.clip
        if type(clip) is not open_clip.CLIP or clip.attn_mask is None or clip.text_pool_type != "argmax":
            return clip.encode_text(tokens)
        # The tower is causal and is read at the end-of-text token, so the padding after it changes nothing.
        end = int(tokens.argmax(1).max()) + 1
        short = {
            "positional_embedding": clip.positional_embedding[:end],
            "attn_mask": clip.attn_mask[:end, :end],
        }
        output = torch.func.functional_call(clip, short, (None, tokens[:, :end]))
        return output["text_features"] if clip.output_dict else output[1]
