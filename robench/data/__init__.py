"""Datasets: labelled image files, their class names, and decoding."""

from robench.data.dataset import Dataset, Sample
from robench.data.folders import read_class_folders

__all__ = ["Dataset", "Sample", "read_class_folders"]
