"""The messages that docs/troubleshooting.md quotes in its headings are still the product's."""

import ast
import re

from tests.support.runs import ROOT


def strings_in(path):
    """Without docstrings, which no user sees."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_each_quoted_message_is_in_the_source():
    headings = re.findall(r"(?m)^### .*", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = re.findall(r'"(.+?)"', "\n".join(headings))
    source = "\n".join(text for path in (ROOT / "orchestrator").rglob("*.py") for text in strings_in(path))
    assert quoted
    assert [message for message in quoted if message not in source] == []
