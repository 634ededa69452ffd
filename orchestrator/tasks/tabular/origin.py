"""Reading a new table as the run in `task.init_from` read its own, so that its weights mean the same."""

from orchestrator.config.tabular import TabularOptions
from orchestrator.data.tables import Table
from orchestrator.data.tables.sheet import matching
from orchestrator.errors import InputError
from orchestrator.tasks.findings import Findings
from orchestrator.tasks.tabular.columns import CategoryColumn, ClassColumn, Columns, NumberColumn
from orchestrator.words import some_of

_ORIGIN = "the run in task.init_from"


def kept_features(
    table: Table, target: str, origin: Columns, options: TabularOptions, findings: Findings
) -> tuple[list[NumberColumn], list[CategoryColumn]]:
    try:
        numbers = {table.find(column.name, "data.train") for column in origin.numbers}
        used = numbers | {table.find(column.name, "data.train") for column in origin.categories}
    except InputError as error:
        raise InputError(f"The weights of task.init_from need all their columns. {error}", key=error.key) from None
    ignored = {table.find(name, "task.options.ignore") for name in options.ignore}
    forced = {table.find(name, "task.options.categorical") for name in options.categorical}
    for key, clashes, role in (
        ("data.target", used & {target}, "an input"),
        ("task.options.ignore", used & ignored, "an input"),
        ("task.options.categorical", numbers & forced, "a number"),
    ):
        if clashes:
            message = f"{key} has {min(clashes)!r}, which {_ORIGIN} takes as {role}. Change one of the two settings."
            raise InputError(message, key=key)
    findings.description.append(f"The columns, their categories and their scaling are those of {_ORIGIN}.")
    if others := [name for name in table.names if name != target and name not in used and name not in ignored]:
        findings.warnings.append(f"These columns are left out, since {_ORIGIN} does not take them: {some_of(others)}.")
    return origin.numbers, origin.categories


def kept_target(
    table: Table, name: str, origin: ClassColumn | NumberColumn, objective: str, findings: Findings
) -> ClassColumn | NumberColumn | None:
    """The earlier classes or scaling, where they suit the column. Otherwise None, with a warning."""
    earlier = "classification" if isinstance(origin, ClassColumn) else "regression"
    if objective not in ("auto", earlier):
        change = f"it was trained for {earlier}"
    elif isinstance(origin, NumberColumn):
        change = "" if matching(origin.name, [name]) else f"it predicted {origin.name!r}"
    else:
        is_known = all((piece.labels(name).places_in(origin.classes) >= 0).all() for _, piece in table.pieces())
        change = "" if is_known else f"its classes are only {some_of(origin.classes)}"
    if change:
        findings.warnings.append(
            f"The target {name!r} is fitted anew and not as in {_ORIGIN}: {change}. The head has to be learnt again."
        )
        return None
    kept = "classes" if isinstance(origin, ClassColumn) else "scaling"
    findings.description.append(f"The target {name!r} is predicted by {earlier}, with the {kept} of {_ORIGIN}.")
    return origin.model_copy(update={"name": name})
