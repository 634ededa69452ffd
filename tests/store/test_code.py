from pathlib import Path

from orchestrator.tasks.user_code import unpack_code

CODE = {Path("task.py"): b"a = 1", Path("parts/model.py"): b"b = 2"}


def test_workers_share_one_folder_for_each_version_of_the_code(tmp_path):
    first, second, other = (unpack_code(code, shared=tmp_path) for code in (CODE, CODE, {Path("task.py"): b"a = 2"}))
    assert first == second and sorted(tmp_path.iterdir()) == sorted([first, other])
    assert ((first / "parts/model.py").read_bytes(), (other / "task.py").read_bytes()) == (b"b = 2", b"a = 2")


def test_a_shared_folder_that_has_lost_a_file_is_not_used(tmp_path):
    (unpack_code(CODE, shared=tmp_path) / "task.py").unlink()
    assert (unpack_code(CODE, shared=tmp_path) / "task.py").read_bytes() == b"a = 1"
