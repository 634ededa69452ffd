import random
import sys
from pathlib import Path

import pytest

from orchestrator import InputError
from orchestrator.tasks.user_code import UserCode, unpack_code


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
        ("class Line: pass", "{}/main.py:Lien", "no class Lien.*mean Line"),
        ("", "{}/mian.py:A", "no file .*mian.py.*mean main.py"),
        ("", "absent.module:A", "no module absent"),
        ("\nimport absent", "main:A", "main.py:2: ModuleNotFoundError.*'absent'"),
        ("from . import other", "{}/main.py:A", "package.module:Class"),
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


CODE = {Path("task.py"): b"a = 1", Path("parts/model.py"): b"b = 2"}


def test_workers_share_one_folder_for_each_version_of_the_code(tmp_path):
    first, second, other = (unpack_code(code, shared=tmp_path) for code in (CODE, CODE, {Path("task.py"): b"a = 2"}))
    assert first == second and sorted(tmp_path.iterdir()) == sorted([first, other])
    assert ((first / "parts/model.py").read_bytes(), (other / "task.py").read_bytes()) == (b"b = 2", b"a = 2")


def test_a_shared_folder_that_has_lost_a_file_is_not_used(tmp_path):
    (unpack_code(CODE, shared=tmp_path) / "task.py").unlink()
    assert (unpack_code(CODE, shared=tmp_path) / "task.py").read_bytes() == b"a = 1"
