import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

from orchestrator import InputError
from orchestrator.config.data import DataConfig
from orchestrator.data.cache import CacheEntry, fingerprint
from orchestrator.data.files import find_files


def in_processes(work, count):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_of_several_runs_at_once_one_builds_and_all_find_it_whole(tmp_path):
    def build(folder):
        (tmp_path / f"builder-{os.getpid()}").touch()
        (folder / "first").touch()
        time.sleep(0.3)
        (folder / "last").touch()

    def work():
        assert (CacheEntry(DataConfig(cache=str(tmp_path)), "x", 1).ensure_built(build) / "last").exists()

    assert in_processes(work, 3) == [0, 0, 0]
    assert len(list(tmp_path.glob("builder-*"))) == 1


def test_a_killed_build_leaves_nothing_that_counts(tmp_path):
    entry = CacheEntry(DataConfig(cache=str(tmp_path)), "x", 1)

    def die(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(lambda: entry.ensure_built(die), 1) == [-signal.SIGKILL]
    assert not entry.exists
    assert os.listdir(entry.ensure_built(lambda folder: (folder / "whole").touch())) == ["whole"]  # noqa: PTH208


def test_an_edit_in_the_middle_of_a_file_changes_its_fingerprint(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_bytes(b"a" * 300_000)
    os.utime(path, (1e9, 1e9))
    files = find_files(str(path), ())[0]
    before = fingerprint(files)
    assert fingerprint(files) == before
    path.write_bytes(b"a" * 150_000 + b"b" + b"a" * 149_999)
    assert fingerprint(files) != before


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"data\.cache: cannot write"):
        CacheEntry(DataConfig(cache=str(tmp_path / "file/below")), "x", 1).ensure_built(print)


def test_a_disk_that_fills_up_is_named_and_leaves_no_entry(tmp_path):
    entry = CacheEntry(DataConfig(cache=str(tmp_path)), "kind", 1)
    with pytest.raises(InputError, match=r"data\.cache: cannot write to .*No space left"):
        entry.ensure_built(lambda _: Path("/dev/full").write_bytes(b"x"))
    assert not entry.exists
