import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import TrainingError
from orchestrator.launch.jobs import client
from orchestrator.launch.jobs.client import NoAnswer

LINES = ["step 1", "", '{"format_version": is no JSON', "naïve", "no end of line"]
LOG = "\n".join(["Running entrypoint for job a: python", *LINES[:4], '{"format_version": 1, "steps": 6}', LINES[4]])


@given(st.lists(st.tuples(st.integers(0, len(LOG)), st.integers(1, 30))))
def test_each_line_is_said_once_wherever_connections_break(connections):
    transcript = client.Transcript((said := []).append)
    for length, piece in connections:
        for start in range(0, length, piece):
            transcript.take(LOG[start : min(start + piece, length)], start)
    transcript.finish(LOG)
    assert (said, transcript.result) == (LINES, {"format_version": 1, "steps": 6})


def test_a_cluster_that_stays_away_is_given_up_on_with_the_command_to_go_on(monkeypatch):
    class Gone:
        address = "http://head:8265"

        def job(self, job):
            raise NoAnswer("No answer.")

    monkeypatch.setattr(client, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.002)
    with pytest.raises(TrainingError, match="jobs logs a --follow --address http://head:8265"):
        client.follow(Gone(), "a", client.Transcript((said := []).append))
    assert said == ["No answer. The job does not need this connection. Trying again."]
