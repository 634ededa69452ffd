"""The `data` section, which the built-in tasks read."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.fields import Section, Text, auto_or_count, one_of, word, written_as
from orchestrator.config.sources import LocationOrSources

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_DELIMITER_NAMES = {character: name for name, character in DELIMITERS.items()} | {r"\t": "tab"}


def _fraction_or_path(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d*[.,]\d+|\d*[.,]?\d+ *%", value):
        value = float(value.replace(",", ".").replace(" ", "").replace("%", "e-2"))
    if isinstance(value, int | float):
        if not 0 <= value < 1:
            raise ValueError(f"expected a path, or a fraction between 0 and 1 such as 0.2, not {value}.")
        return float(value) or None
    if isinstance(value, list | dict):
        raise ValueError("expected one path or a fraction. For several files, give their folder or a glob.")
    return value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError(f"{name!r} is not a text encoding. Common ones are cp1252 and utf-16.") from None
    return name


def _delimiter_name(value: Any) -> Any:
    return _DELIMITER_NAMES.get(str(value), value)


def _missing_spellings(value: Any) -> Any:
    """Read `data.missing`. YAML's null stands for the word "null", and an empty cell is always missing."""
    if not isinstance(value, list):
        return value
    return ["null" if spelling is None else spelling for spelling in value if spelling != ""]


def _column_names(value: Any) -> Any:
    """Take names that were typed without brackets, as in a header."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _distinct(names: list[str] | None) -> list[str] | None:
    if names and (twice := [name for name, count in Counter(names).items() if count > 1]):
        raise ValueError(f"two columns are called {twice[0]!r}. Rename one.")
    return names or None


def _as_list(value: Any) -> Any:
    """Take a single value for a list of one."""
    return [value] if isinstance(value, str | int | float) else value


def listed_sizes(value: Any) -> Any:
    """Read sizes that were typed without brackets.

    YAML takes 256,128 for one text, which would pass for 256128.
    """
    if not (isinstance(value, str) and re.fullmatch(r"\d+(, *\d+)+", value)):
        return _as_list(value)
    if not re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        return value.split(",")
    digits = value.replace(",", "")
    if value[1] == "," or ",0" in value or int(digits).bit_count() == 1:  # as in 1,536, 20,000 and 16,384
        return [value]
    raise ValueError(f"{value} could be one number or several. Write [{value.replace(',', ', ')}] or {digits}.")


FractionOrPath = Annotated[float | Text | None, BeforeValidator(_fraction_or_path)]
Texts = Annotated[list[Text], BeforeValidator(_as_list, list[Text] | Text)]
Delimiter = Annotated[
    str,
    one_of("auto", *DELIMITERS),
    BeforeValidator(_delimiter_name, written_as(word("auto", *DELIMITERS, aliases=_DELIMITER_NAMES))),
]
DecimalMark = Annotated[
    Literal["auto", "point", "comma"], one_of("auto", "point", "comma", aliases={".": "point", ",": "comma"})
]


class SplitsConfig(Section):
    """The names of the splits in a folder that has several."""

    train: Text | None = Field(default=None, description="the split that `data.train` takes, such as `train_sft`")
    validation: Text | None = Field(default=None, description="the split that `data.validation` takes")
    test: Text | None = Field(default=None, description="the split that `data.test` takes")


class DataConfig(Section):
    """The `data` section."""

    train: LocationOrSources = Field(
        default=None,
        description="a file, folder, glob or URI, or a list of them with weights: [a mixture](data.md#mixtures)",
    )
    validation: FractionOrPath = Field(
        default=0.2,
        description="a file, folder, glob or URI, or a fraction held out of `data.train`, or `null` for none",
    )
    test: FractionOrPath = Field(
        default=None, description="as `data.validation`. The model that is kept is evaluated on it once, at the end"
    )
    subset: Text | None = Field(
        default=None, description="the [subset](data.md#subsets-and-splits) to take of a data set that has several"
    )
    splits: SplitsConfig = Field(
        default=SplitsConfig(), description="the names of a folder's splits, where they are not the usual ones"
    )
    target: Text | None = Field(default=None, description="the column to predict")
    cache: Text | None = Field(
        default=None,
        description="where prepared data is kept. `null` is `$ORCHESTRATOR_CACHE`, or else `orchestrator` in "
        "`$XDG_CACHE_HOME` or `~/.cache`",
    )

    encoding: Annotated[Text, AfterValidator(_known_encoding)] = Field(
        default="utf-8", description="of text files, such as `cp1252` or `utf-16`"
    )
    delimiter: Delimiter = Field(
        default="auto", description="`comma`, `semicolon`, `tab`, `pipe` or `space`; `auto` goes by the header"
    )
    decimal: DecimalMark = Field(
        default="auto", description="the decimal mark of a table's numbers: `point` or `comma`"
    )
    header_line: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto", description="the line with the column names, counted from 1"
    )
    columns: Annotated[Texts | None, BeforeValidator(_column_names), AfterValidator(_distinct)] = Field(
        default=None, description="the column names, in order, of a table that has [no header](tables.md#the-header)"
    )
    sheet: Text | None = Field(
        default=None, description="the sheet of a [workbook](tables.md#workbooks); `null` goes by the column names"
    )
    unlabelled: Annotated[Literal["refuse", "skip"], one_of("refuse", "skip")] = Field(
        default="refuse", description="`skip` leaves out a table's rows that have no target"
    )
    missing: Annotated[Texts | None, BeforeValidator(_missing_spellings, list[str | None] | Text | None)] = Field(
        default=None,
        description="a list that replaces the [usual spellings](tables.md#cells) of a missing value, such as "
        "`[-999]`. An empty cell is always missing",
    )

    @model_validator(mode="after")
    def _leaves_rows_for_training(self) -> Self:
        if sum(fraction for fraction in (self.validation, self.test) if isinstance(fraction, float)) >= 1:
            raise ValueError("the validation and test fractions add up to 1 or more. Leave some for training.")
        return self

    @model_validator(mode="after")
    def _has_one_source_of_names(self) -> Self:
        if self.columns and self.header_line != "auto":
            raise ValueError("columns is for a table with no header, and header_line for one with a header. Set one.")
        return self

    @model_validator(mode="after")
    def _named_splits_have_a_folder(self) -> Self:
        for split in ("validation", "test"):
            if getattr(self.splits, split) and not isinstance(getattr(self, split), str):
                raise ValueError(f"splits.{split} names a split of the folder in data.{split}. Set that too.")
        return self
