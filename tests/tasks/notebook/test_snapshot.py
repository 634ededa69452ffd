"""Snapshots of a real IPython session's cells, imported as any file would be."""

import importlib
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from orchestrator.tasks.notebook import definitions
from orchestrator.tasks.notebook.definitions import Unstorable
from orchestrator.tasks.notebook.snapshot import take_snapshot


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Runs cells, and returns the notebook's names."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
        return shell.user_ns

    yield run
    shell.restore_sys_module_state()


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def load(snapshot):
        for name, content in snapshot.files.items():
            (tmp_path / name).write_bytes(content)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("main_definitions")

    yield load
    for name in ("main_definitions", "main_values"):
        sys.modules.pop(name, None)


def snapshot_of(names):
    return take_snapshot({"Job": names["Job"]})


def source_of(snapshot):
    return next(iter(snapshot.files.values())).decode()


SESSION = (
    "import dataclasses, enum, functools, pathlib, torch, xml.dom.minidom\nimport numpy as np\n"
    "from torch.nn.functional import relu as rectify\nfrom math import *",
    "@dataclasses.dataclass\nclass Sizes:\n    width: int = 1",
    "@dataclasses.dataclass\nclass Sizes:\n    width: int = 3",
    "class Mode(enum.Enum):\n    UP = 10\nSCALE, unused = 2, (n for n in ())\nsizes, mode = Sizes(4), Mode.UP\n"
    "table, counts, folder = torch.arange(100.0)[:3], np.arange(3), pathlib.Path('/data')\n"
    "half = lambda x: x / SCALE",
    "if True:\n    @functools.cache\n    def note():\n        return '''a\n    b'''\n"
    "STEPS = {'half': half, 'note': note}",
    """class Base:
    def other(self):
        return Job.__name__

    @staticmethod
    @torch.no_grad()
    def doubled(x, by=SCALE):
        return x * by  # a comment that stays""",
    """class Job(Base):
    widths = [n * SCALE for n in range(2)]

    @property
    def answer(self):
        tag = xml.dom.minidom.parseString("<a/>").documentElement.tagName
        sums = [rectify(table - 1).sum().item(), int(counts.sum()), sizes.width, Sizes().width, mode.value, floor(pi)]
        return [*sums, STEPS["half"](self.doubled(7)), STEPS["note"](), self.other(), self.widths, folder.name, tag]
print("not this")""",
)


def test_a_class_brings_all_that_it_uses_as_source_and_nothing_else(notebook, imported):
    snapshot = snapshot_of(notebook(*SESSION))
    assert imported(snapshot).Job().answer == [1.0, 3, 4, 3, 10, 3, 7.0, "a\n    b", "Job", [0, 2], "data", "a"]
    source = source_of(snapshot)
    assert "# a comment that stays" in source and "import xml.dom.minidom" in source
    assert "from torch.nn.functional import relu as rectify" in source
    assert not snapshot.warnings and "unused" not in source and "not this" not in source


def test_the_same_cells_run_again_give_the_same_files(notebook):
    first = snapshot_of(names := notebook(*SESSION))
    held = dict(names)  # so that nothing gets the same address
    assert snapshot_of(notebook(*SESSION)).files == first.files and held["table"] is not names["table"]


@pytest.mark.parametrize(
    "cells",
    [
        ("N = 5", "class Job:\n    def answer(self, n=N): return n", "N = 6"),
        ("class Job:\n    n = 1\n    def answer(self): return self.n", "Job.n = 5"),
        ("class Job:\n    def answer(self): return 1", "Job.answer = lambda self: 5"),
        (
            "class Base:\n    def answer(self, n=3): return n + 2",
            "class Job(Base): pass",
            "class Base:\n    def answer(self, n=3): return n - 2",
        ),
        ("def make(n):\n    class Job:\n        def answer(self): return n\n    return Job\nJob = make(5)",),
    ],
    ids=["default", "attribute", "method", "base", "closure"],
)
def test_what_its_source_would_not_give_again_is_pickled_with_a_warning(notebook, imported, cells):
    names = notebook(*cells)
    method = names["Job"].answer
    snapshot = snapshot_of(names)
    assert imported(snapshot).Job().answer() == 5 and names["Job"].answer is method
    assert "only in Python" in snapshot.warnings[0]


def test_bytecode_is_refused_by_another_python(notebook, imported, monkeypatch):
    snapshot = snapshot_of(notebook("class Job: pass", "Job.answer = lambda self: 5"))
    with monkeypatch.context() as patch, pytest.raises(ImportError, match="stored as bytecode"):
        patch.setattr(sys, "version_info", (3, 99))
        imported(snapshot)


def test_a_vocabularys_tokens_and_a_folder_are_no_secrets(notebook, imported):
    names = notebook("OOV_TOKEN, pwd = '<unknown>', '/home/project'", "class Job:\n    answer = OOV_TOKEN, pwd")
    assert imported(snapshot_of(names)).Job.answer == ("<unknown>", "/home/project")


def test_a_class_attribute_drawn_at_random_keeps_its_values(notebook, imported):
    names = notebook("import torch\nclass Job:\n    noise = torch.randn(4)")
    assert torch.equal(imported(snapshot_of(names)).Job.noise, names["Job"].noise)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rows", "(n for n in ())", "uses rows.*cannot pickle 'generator'"),
        ("rows", "torch.zeros(2**19)", "uses rows.* 1 MiB"),
        ("HF_TOKEN", "'hunter2hunter2'", "HF_TOKEN.*secret"),
        ("CFG", "{'db': ['postgres://me:hunter2@127.0.0.1']}", "CFG.*secret"),
    ],
)
def test_a_global_that_cannot_be_stored_is_named(notebook, monkeypatch, name, value, message):
    monkeypatch.setattr(definitions, "MAX_BYTES", 1 << 20)
    names = notebook(f"import torch\n{name} = {value}", f"class Job:\n    def answer(self): return {name}")
    with pytest.raises(Unstorable, match=message):
        snapshot_of(names)
