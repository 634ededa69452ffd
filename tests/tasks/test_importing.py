import random
import sys

import pytest

from orchestrator import InputError
from orchestrator.tasks.user_code import UserCode


def find(folder, name):
    return UserCode([folder]).find(name.format(folder), "task.name")


def test_a_file_named_like_a_standard_module_does_not_replace_it(tmp_path):
    (tmp_path / "random.py").write_text("class A: pass")
    assert find(tmp_path, "{}/random.py:A").__name__ == "A"
    assert sys.modules["random"] is random


def test_an_edited_sibling_is_imported_afresh(tmp_path):
    (tmp_path / "main.py").write_text("from sibling import VALUE\nclass A: value = VALUE")
    for value in (1, 2):  # the same size within the same second, which Python's bytecode cache cannot tell apart
        (tmp_path / "sibling.py").write_text(f"VALUE = {value}")
        assert find(tmp_path, "{}/main.py:A").value == value


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("class Line: pass", "{}/main.py:Lien", "has no class Lien. Did you mean Line?"),
        ("", "{}/mian.py:A", "there is no file .*mian.py. Did you mean main.py?"),
        ("", "absent.module:A", "there is no module absent"),
        ("\nimport absent", "main:A", "failed at .*main.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("from . import other", "{}/main.py:A", "Name it as package.module:Class"),
        ("def f(:", "{}/main.py:A", r"SyntaxError: .*main.py, line 1"),
        ("import sys; sys.exit(3)", "{}/main.py:A", "failed at .*main.py:1: SystemExit"),
    ],
)
def test_a_task_that_cannot_be_imported_is_refused_with_the_place(tmp_path, source, name, message):
    (tmp_path / "main.py").write_text(source)
    with pytest.raises(InputError, match=message):
        find(tmp_path, name)


def test_the_copy_of_the_code_has_siblings_and_packages_but_no_earlier_runs(tmp_path):
    wanted = {"sibling.py", "pack/__init__.py", "pack/main.py", "pack/inner/__init__.py"}
    for name in (*wanted, "pack/runs/first/code/pack/main.py", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("class A: pass")
    code = UserCode([tmp_path])
    code.find("pack.main:A", "task.name")
    assert set(map(str, code.files(["pack.main:A"]))) == wanted
