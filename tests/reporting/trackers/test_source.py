import json

from orchestrator.reporting.trackers.source import MetricsTail
from orchestrator.storage.paths import StoragePath


def lines(steps, loss=1.0):
    return "".join(json.dumps({"step": step, "train_loss": loss}) + "\n" for step in steps)


def steps(tail):
    return [row["step"] for batch in tail.batches() for row in batch]


def test_each_whole_row_comes_once_as_the_file_grows(tmp_path):
    tail = MetricsTail(StoragePath.of(file := tmp_path / "metrics.jsonl"))
    assert steps(tail) == []
    file.write_text(lines(range(500))[:-1])
    assert steps(tail) == list(range(499))
    file.write_text(lines(range(502)))
    assert (steps(tail), steps(tail)) == ([499, 500, 501], [])


def test_a_file_that_was_cut_and_has_grown_past_its_old_end_is_read_from_the_start(tmp_path):
    tail = MetricsTail(StoragePath.of(file := tmp_path / "metrics.jsonl"))
    file.write_text(lines(range(5)))
    steps(tail)
    file.write_text(lines(range(2)) + lines(range(2, 9), loss=0.125))
    assert steps(tail) == list(range(9))


def test_rows_that_come_during_a_reading_wait_for_the_next(tmp_path):
    tail = MetricsTail(StoragePath.of(file := tmp_path / "metrics.jsonl"))
    file.write_text(lines(range(201)))
    next(batches := tail.batches())
    with file.open("a") as growing:
        growing.write(lines([201]))
    assert ([row["step"] for batch in batches for row in batch], steps(tail)) == ([200], [201])


def test_a_batch_that_could_not_be_sent_comes_again(tmp_path):
    tail = MetricsTail(StoragePath.of(file := tmp_path / "metrics.jsonl"))
    file.write_text(lines(range(3)))
    next(tail.batches())
    assert steps(tail) == [0, 1, 2]
