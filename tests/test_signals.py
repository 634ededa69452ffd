import signal
import time

import pytest

from orchestrator.errors import Interrupted
from orchestrator.signals import StopSignals


def test_in_a_slurm_job_sigterm_after_the_warning_lets_the_save_finish_but_ctrl_c_does_not(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with StopSignals() as signals:
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGTERM)
        assert signals.received == signal.SIGUSR1
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
