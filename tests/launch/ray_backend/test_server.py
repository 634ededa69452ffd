"""The Ray process's handling of its messages, without Ray."""

import multiprocessing
import sys
import threading
import time

from orchestrator.launch.ray_backend.server import _Server


class NeedsAnImport:
    def __reduce__(self):
        return __import__, ("slow_to_import",)


def test_nothing_forks_while_a_message_is_importing_a_module(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(0.3)\nis_whole = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    ours, theirs = multiprocessing.Pipe()
    server, at_the_fork = _Server(theirs, tmp_path), []
    ours.send(NeedsAnImport())
    threading.Thread(target=server._receive).start()
    while "slow_to_import" not in sys.modules:
        time.sleep(0.01)
    server._fork(lambda *_: at_the_fork.append(hasattr(sys.modules.pop("slow_to_import"), "is_whole")))
    assert at_the_fork == [True]
