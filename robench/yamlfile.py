"""The YAML files that users write."""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from robench.errors import UsageError

_MOST_BYTES, _MOST_VALUES = 1 << 20, 200_000


class _Loader(yaml.SafeLoader):
    """YAML keeps only the last of a repeated key, and users repeat keys as they repeat flags."""

    def construct_document(self, node: yaml.Node) -> Any:
        """A few aliases of aliases stand for billions of values."""
        waiting, count = [node], 0
        while waiting and (count := count + 1) + len(waiting) <= _MOST_VALUES:
            if isinstance(each := waiting.pop(), yaml.CollectionNode):
                waiting += chain.from_iterable(each.value) if isinstance(each, yaml.MappingNode) else each.value
        if waiting:
            raise yaml.YAMLError(f"it holds more than {_MOST_VALUES:,} values, which is the limit")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        for key, times in Counter(str(key.value) for key, _ in node.value).items():
            if times > 1:
                raise yaml.YAMLError(f"'{key}' is set twice. Write a list: {key}: [first, second]")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise yaml.YAMLError("it is larger than 1 MiB, which is the limit")
        with path.open("rb") as file:
            return yaml.load(file, _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
