"""Interrupting a search whose trials run in this process."""

import signal

from orchestrator.search.pools import OwnProcessPool


def stop_at_trial(monkeypatch, count):
    """Send SIGTERM as so many trials have been started. Return the list that gains each started trial's number."""
    run, calls = OwnProcessPool._run, []

    def run_and_stop(pool, trial):
        calls.append(trial.number)
        if len(calls) == count:
            signal.raise_signal(signal.SIGTERM)
        return run(pool, trial)

    monkeypatch.setattr(OwnProcessPool, "_run", run_and_stop)
    return calls
