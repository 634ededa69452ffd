"""Rewrites the tables in config.md from the schema. `make docs` runs it."""

import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from orchestrator.config.durations import Duration
from orchestrator.config.fields import Section, settings_of
from orchestrator.config.schema import Config
from orchestrator.registry import task_options

PAGE = Path(__file__).with_name("config.md")
# A comment names the sections, or the built-in task, whose table follows it.
_TABLE = re.compile(r"^<!-- make docs: (.+) -->\n(?:\|.*\n)*", re.MULTILINE)


def rewritten(page: str) -> str:
    return _TABLE.sub(lambda found: f"<!-- make docs: {found[1]} -->\n{_table(found[1].split())}", page)


def _table(names: list[str]) -> str:
    rows = [("key", "default", "meaning"), ("---", "---", "---")]
    for name in names:
        if name in task_options():
            settings = dict(settings_of(task_options()[name]))
        else:
            settings = {key: field for key, field in settings_of(Config) if key.partition(".")[0] == name}
        is_section = name not in task_options() and len(settings) > 1
        rows += [(f"`{key}`", _default(field), str(field.description)) for key, field in settings.items()][is_section:]
    return "".join(f"| {' | '.join(row)} |\n".replace("|  |", "| |") for row in rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return ""
    value = field.get_default(call_default_factory=True)
    if isinstance(field.json_schema_extra, dict):  # what a default of null stands for
        value = field.json_schema_extra.get("default", value)
    if isinstance(value, Section):
        return ""
    return f"`{value if isinstance(value, str | Duration) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
