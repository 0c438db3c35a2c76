"""Figures quoted from papers. They are never cells, so nothing can rank or average them with measured ones."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from robench.errors import UsageError
from robench.tables.table import MISSING, Table
from robench.yamlfile import read_yaml

Text = Annotated[str, Field(min_length=1)]


class _Quote(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    defense: Text
    source: Text
    setting: Text
    """The model, the data and the budget."""
    figures: Annotated[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]], Field(min_length=1)]

    def show(self, name: str) -> str:
        """YAML drops the zero of 61.70, which the figures beside it bring back."""
        decimals = max(len(f"{value:.10f}".rstrip("0").partition(".")[2]) for value in self.figures.values())
        return f"{self.figures[name]:.{decimals}f}"

    @property
    def citation(self) -> str:
        return f"{self.source.removesuffix('.')}. {self.setting.removesuffix('.')}."


def quoted_table(file: Path) -> Table:
    try:
        quotes = TypeAdapter(Annotated[list[_Quote], Field(min_length=1)]).validate_python(read_yaml(file))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ", ".join(f"item {part + 1}" if isinstance(part, int) else part for part in problem["loc"])
        raise UsageError(
            f"{file} must be a list of defense, source, setting and figures. {where or 'Here'}: {problem['msg']}."
        ) from None
    sources = list(dict.fromkeys(quote.citation for quote in quotes))
    columns = list(dict.fromkeys(name for quote in quotes for name in quote.figures))
    rows = [
        [
            quote.defense,
            f"({1 + sources.index(quote.citation)})",
            *(quote.show(name) if name in quote.figures else MISSING for name in columns),
        ]
        for quote in quotes
    ]
    notes = ["These come from other protocols, were not checked, and cannot be ranked with measured figures."]
    notes += [f"({number}) {source}" for number, source in enumerate(sources, 1)]
    return Table("Quoted from papers, and not measured (%)", ["Defense", "Source", *columns], rows, notes, names=2)
