"""The command line, run as a user runs it, and the processes that it starts."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil

from tests.support.runs import ROOT


class Command:
    def __init__(self, folder, *arguments, environment=None):
        self._mark = uuid.uuid4().hex
        self._out, self._err = folder / f"{self._mark}.out", folder / f"{self._mark}.err"
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        variables = os.environ | {"PYTHONPATH": paths, "STARTED_BY_TEST": self._mark} | (environment or {})
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator", *map(str, arguments)],
                cwd=folder,
                env=variables,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            )
        self._sessions = {self.process.pid}

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def finish(self, status=0, timeout=350):
        assert self.process.wait(timeout) == status, f"Exit code {self.process.returncode}\n{self.stdout}{self.stderr}"
        return self

    def wait_until(self, condition):
        def has_come_about():
            is_running = self.process.poll() is None
            holds = condition()
            assert holds or is_running, self.stdout + self.stderr
            return holds

        wait_until(has_come_about)
        self.processes()  # notes Ray's session while it is there

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def processes(self):
        """Every live process that the command started, orphans included."""
        marked, sessions = [], self._sessions
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # Ray's workers write their title over their environment, so they are known by their session.
                if process.environ().get("STARTED_BY_TEST") == self._mark:
                    sessions.add(os.getsid(process.pid))
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                    marked.append(process)
        return marked

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
