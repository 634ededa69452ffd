"""Reading, checking and learning from the data once, before training starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

from orchestrator.config.data import DataConfig
from orchestrator.data.sampler import Indices
from orchestrator.data.scratch import IN_MEMORY, Scratch
from orchestrator.data.splits import HELD_OUT, held_out_fractions, locations_of
from orchestrator.data.tables import Table
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.builtin import Findings
from orchestrator.tasks.tabular.columns import (
    ColumnReader,
    choose_objective,
    fit_amount,
    fit_classes,
    fit_features,
    kept_features,
    kept_target,
)
from orchestrator.tasks.tabular.data import EncodedRows, TableSource, build_cache_entry, encode, split_table
from orchestrator.tasks.tabular.dates import example_of
from orchestrator.tasks.tabular.drift import unknown_category_warnings
from orchestrator.tasks.tabular.spec import TabularOptions
from orchestrator.tasks.tabular.state import ClassColumn, NumberColumn, TableColumns, TabularState


def fit(
    data: DataConfig, options: TabularOptions, seed: int, origin: TabularState | None
) -> tuple[TabularState, dict[str, EncodedRows]]:
    """Return what was learnt from the training rows, and the examples of those splits that are at hand."""
    trained = origin.conventions if origin else None
    sources = {split: TableSource(data, path, trained) for split, path in locations_of(data).items()}
    preparation = _Preparation(data, options, seed, origin, sources)
    if not any(source.is_cached for source in sources.values()):
        return preparation.run(IN_MEMORY)

    def build(folder: Path) -> None:
        (folder / "fitted.json").write_text(preparation.run(Scratch(folder))[0].model_dump_json(), "utf-8")

    key = {
        "tables": {split: source.key for split, source in sources.items()},
        "holds": sorted(TabularState.model_fields),
        "dealing": [held_out_fractions(data), seed],
        "options": options.model_dump(mode="json", exclude={"hidden_sizes", "dropout"}),
        "origin": origin and origin.columns.model_dump(mode="json"),
    }
    folder = build_cache_entry(data, "columns", key, build)
    return TabularState.model_validate_json((folder / "fitted.json").read_bytes()), {}


@dataclass(frozen=True)
class _Preparation:
    """One pass over the tables of all splits, which gathers what the user is told about them."""

    data: DataConfig
    options: TabularOptions
    seed: int
    origin: TabularState | None
    sources: dict[str, TableSource]
    findings: Findings = field(default_factory=Findings)

    def run(self, scratch: Scratch) -> tuple[TabularState, dict[str, EncodedRows]]:
        description, warnings = self.findings.description, self.findings.warnings
        with self.sources["train"].open(scratch) as reader:
            columns, rows = self._columns(reader)
            conventions = reader.table.conventions(column.name for column in columns.all_numbers())
            split_key = [held_out_fractions(self.data), self.seed]
            train = self.sources["train"].encoded(columns, split_key, partial(encode, reader, columns, rows))
        description.insert(0, _describe_table("train", reader.table))
        splits, checksums = train.splits(), {}
        warnings += _about("train", train.warnings) if self.origin else reader.table.warnings()
        for split in HELD_OUT:
            if split in self.sources:
                source = self.sources[split].read_with(conventions)
                with source.open(scratch) as own:
                    encoded = source.encoded(columns, None, partial(encode, own, columns, {}))
                splits[split], checksums[split] = encoded.examples, encoded.checksum
                description.append(_describe_table(split, own.table))
                if shared := sorted(set(own.table.paths) & set(reader.table.paths)):
                    warnings.append(f"data.{split} is not held out: data.train also has {abbreviated_list(shared)}.")
                warnings += _about(split, encoded.warnings)
            elif examples := splits.get(split):
                unknown = examples.unknown_categories()
                warnings += _about(split, unknown_category_warnings(len(examples), unknown, columns))
        state = TabularState(
            columns=columns,
            checksum=train.checksum,
            held_out_checksums=checksums,
            conventions=conventions,
            origin_conventions=self.origin.conventions if self.origin else None,
            description=description,
            warnings=warnings,
            identifiers=self.findings.identifiers,
        )
        return state, splits

    def _columns(self, reader: ColumnReader) -> tuple[TableColumns, dict[str, Indices]]:
        target, rows = self._target(reader)
        if isinstance(target, ClassColumn):
            classes = target.classes
            positive = f" F1 and AUROC take {classes[1]} as positive." if len(classes) == 2 else ""
            self.findings.description.append(f"Classes ({len(classes):,}): {abbreviated_list(classes, 10)}.{positive}")
        if self.origin:
            numbers, categories = kept_features(
                reader.table, target.name, self.origin.columns, self.options, self.findings
            )
        else:
            numbers, categories = fit_features(reader, target.name, rows["train"], self.options, self.findings)
        for kind, columns in (("Number", numbers), ("Category", categories)):
            if names := [column.name for column in columns if not getattr(column, "date_part", None)]:
                self.findings.description.append(f"{kind} columns ({len(names):,}): {abbreviated_list(names)}.")
        self.findings.description.extend(_describe_dates(numbers))
        if percentages := [c.name for c in (*numbers, target) if isinstance(c, NumberColumn) and c.unit == "%"]:
            self.findings.description.append(f"5% is read as 0.05 in {abbreviated_list(percentages)}.")
        return TableColumns(numbers=numbers, categories=categories, target=target), rows

    def _target(self, reader: ColumnReader) -> tuple[ClassColumn | NumberColumn, dict[str, Indices]]:
        data, table, findings = self.data, reader.table, self.findings
        if data.target is None:
            raise InputError(
                f"data.target must name the column to predict, such as {table.names[-1]!r}.", key="data.target"
            )
        name = table.find(data.target, "data.target")
        objective: str = self.options.objective
        if self.origin and (kept := kept_target(table, name, self.origin.columns.target, objective, findings)):
            return kept, split_table(reader, kept, data, self.seed)
        reason = "task.options.objective says so"
        if objective == "auto":
            objective, reason = choose_objective(reader, name, findings)
        findings.description.append(f"The target {name!r} is predicted by {objective}, because {reason}.")
        if objective == "regression":
            rows = split_table(reader, None, data, self.seed)
            return fit_amount(reader, name, rows["train"]), rows
        target = fit_classes(reader, name, findings)
        return target, split_table(reader, target, data, self.seed)


def _describe_dates(numbers: list[NumberColumn]) -> Iterator[str]:
    for (name, date_format), parts in groupby(numbers, lambda column: (column.name, column.date_format)):
        if date_format:
            taken = ", ".join(str(column.date_part) for column in parts)
            yield f"{name!r} holds dates such as {example_of(date_format)}. The model takes their {taken}."


def _about(split: str, warnings: list[str]) -> list[str]:
    return [f"data.{split}: {warning}" for warning in warnings]


def _describe_table(split: str, table: Table) -> str:
    files = table.paths[0] if len(table.paths) == 1 else f"{len(table.paths):,} files"
    return "; ".join([f"data.{split} has {len(table):,} rows in {files}", *table.notes()]) + "."
