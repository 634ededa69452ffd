"""The registry of built-in tasks: all that the rest of the package knows about each one."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from orchestrator.config.fields import Section
    from orchestrator.config.schema import Config
    from orchestrator.tasks.starter import InitRequest, Starter

    OptionValues = Callable[[str], set[object]]
    """Gives every value that a task option takes: one in a run, and maybe several in a search."""

BUILT_IN_TASKS = {
    "tabular": "orchestrator.tasks.tabular.spec",
    "images": "orchestrator.tasks.images.spec",
    "language-model": "orchestrator.tasks.language_model.spec",
    "huggingface": "orchestrator.tasks.huggingface.spec",
}
"""The module that holds each task's `SPEC`. Reading a config imports it, so it should not import torch."""


@dataclass(frozen=True)
class TaskSpec:
    """What can be known about a built-in task without importing its class."""

    task_class: str
    """A `BuiltInTask`, as `package.module:Class`."""
    options: type[Section]
    """The schema of `task.options`."""
    starter: Callable[[InitRequest], Starter] | None = None
    """The config and sample data that `init` writes."""
    requires: tuple[str, ...] = ()
    """Optional modules without which the class cannot be imported."""
    packages: Callable[[OptionValues], set[str]] | None = None
    """The optional packages that a cluster needs for these options."""
    data_files: str | None = None
    """The `package.module:function` that lists the files for hosts to compare, given the config and a location.

    None means those with its `extensions`.
    """
    extensions: str = "orchestrator.data.tables:IN_FOLDERS"
    """The `package.module:NAME` of the extensions that the task reads in a folder, among which splits are sought."""
    check_origin: Callable[[Config, Config], None] | None = None
    """Given the config of the run in `task.init_from` and this one, refuses weights that would not carry over."""
    plans_without_data: bool = False
    takes_mixtures: bool = False
    """Whether `data.train` may be a list of sources."""
    next_command: str = "predict"
    """What `init` suggests doing with the trained model."""


def task_spec(name: str) -> TaskSpec | None:
    """The spec of the built-in task of this name, or None for a user's class."""
    return importlib.import_module(BUILT_IN_TASKS[name]).SPEC if name in BUILT_IN_TASKS else None


def task_options() -> dict[str, type[Section]]:
    """The schema of each built-in task's options, by the task's name."""
    return {name: spec.options for name in BUILT_IN_TASKS if (spec := task_spec(name))}
