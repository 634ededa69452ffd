import subprocess
import sys

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.installation import require
from orchestrator.registry import BUILT_IN_TASKS
from tests.support.runs import ROOT


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)  # how Python marks a module that cannot be imported
    with pytest.raises(InputError, match=r"images task.*pip install pillow$"):
        require("The images task", "torch", "PIL")


def test_the_images_task_asks_for_pillow_before_it_imports_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "PIL", None)
    config = {"task": {"name": "images"}, "data": {"train": str(tmp_path)}, "training": {"duration": "1 step"}}
    with pytest.raises(InputError, match="pip install pillow"):
        orchestrator.plan(config)


@pytest.mark.parametrize("module", BUILT_IN_TASKS.values(), ids=BUILT_IN_TASKS)
def test_a_tasks_spec_can_be_the_first_import_and_needs_no_large_package(module):
    program = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"torch", "numpy", "pyarrow", "PIL", "transformers"} & set(imported.stdout.split())
