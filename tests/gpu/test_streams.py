import pytest

from tests.support.gpus import needs_two
from tests.support.plain import largest_difference
from tests.support.runs import job_for, toy, weights

pytestmark = pytest.mark.gpu


@needs_two
def test_a_sharded_streams_examples_travel_beside_nccl(ranks, tmp_path):
    (tmp_path / "sizes").write_text("7 0 12 1 5")
    on_cards, on_a_cpu = (
        toy("streamed.py:Points", tmp_path / run, {"folder": str(tmp_path), "lanes": 3}) for run in "ab"
    )
    ranks.run(job_for(on_cards, 2, "cuda"))
    ranks.train(on_a_cpu, 1)
    assert largest_difference(weights(tmp_path / "a"), weights(tmp_path / "b")) < 1e-12
