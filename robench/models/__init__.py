"""Models as robench sees them, and how open_clip's are loaded and made fast."""

from robench.models.embedder import Embedder, Tower
from robench.models.openclip import from_open_clip, load_open_clip

__all__ = ["Embedder", "Tower", "from_open_clip", "load_open_clip"]
