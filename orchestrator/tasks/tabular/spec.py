"""The `tabular` task's entry in the registry: its options, and a starter project about customers who leave."""

import random
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orchestrator.config.data import Texts, listed_sizes
from orchestrator.config.fields import Count, Real, Section, Whole, one_of
from orchestrator.registry import TaskSpec
from orchestrator.tasks.starter import InitRequest, Settings, Starter, data_settings, default_settings

_ROWS = 2000
_PLANS = {"basic": (12, 1.5), "plus": (25, 0), "family": (40, -1.5)}  # the price, and the urge to leave


class TabularOptions(Section):
    objective: Annotated[
        Literal["auto", "classification", "regression"], one_of("auto", "classification", "regression")
    ] = Field(
        default="auto",
        description="`classification` or `regression`; `auto` [goes by the target's "
        "values](tabular.md#defaults-that-decide-the-weights)",
    )
    categorical: Texts = Field(default=[], description="columns to read as categories, whatever they hold")
    ignore: Texts = Field(default=[], description="columns to leave out")
    dates: Annotated[Literal["categories", "parts"], one_of("categories", "parts")] = Field(
        default="categories",
        description="`parts` takes [the year, month, weekday and hour](tabular.md#dates) of a column of dates. "
        "`categories` reads it like any text",
    )
    bins: Annotated[Whole, Field(ge=0, le=1024)] = Field(
        default=0,
        description="the maximum number of each number column's [bins](tabular.md#defaults-that-decide-the-weights), "
        "which helps with thresholds and outliers",
    )
    hidden_sizes: Annotated[list[Count], BeforeValidator(listed_sizes, list[Count] | Count)] = Field(
        default=[256, 128], description="widths of the hidden layers; `[]` gives a linear model"
    )
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(default=0.0, description="after each hidden layer")


def starter(request: InitRequest) -> Starter:
    settings: Settings = {
        "task.name": ("tabular", "a perceptron that predicts one column from the others"),
        "task.options.ignore": ([], "columns to leave out, such as IDs"),
        "task.options.categorical": ([], "columns of numbers that are only labels, such as postcodes"),
        "task.options.dates": ("parts", "a date gives its year, month, weekday and hour"),
        "task.options.bins": (16, "for each number column; 0 uses the numbers as they are"),
        "task.options.hidden_sizes": ([256, 128], ""),
        **data_settings("customers.csv", "CSV, Excel, Parquet or JSON Lines"),
        "data.target": (None if request.has_data else "churned", "the column to predict"),
        **default_settings(lr=3e-3),
        "evaluation.early_stopping.patience": (10, "stop after this many evaluations without an improvement"),
    }
    return Starter(
        settings, steps=4000, max_epochs=30, max_batch_size=1024, sample_examples=_ROWS * 4 // 5, files=_customers
    )


def _customers() -> dict[str, bytes]:
    draw, lines = random.Random(0), ["months,plan,monthly_bill,support_calls,churned"]
    for _ in range(_ROWS):
        plan, months, calls = draw.choice([*_PLANS]), draw.randint(1, 72), int(draw.expovariate(0.5))
        price, urge = _PLANS[plan]
        bill = price * draw.uniform(0.7, 1.6)
        urge += 3 * (months < 12) - months / 15 + 0.8 * calls + 6 * (bill / price - 1.15) + draw.gauss(0, 0.7)
        lines.append(f"{months},{plan},{bill:.2f},{calls},{'yes' if urge > 0 else 'no'}")
    return {"customers.csv": "\n".join([*lines, ""]).encode()}


SPEC = TaskSpec("orchestrator.tasks.tabular.task:TabularTask", TabularOptions, starter)
