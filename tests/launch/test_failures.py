import pytest

import orchestrator
from tests.support.runs import toy


@pytest.mark.parametrize(("hook", "blames_the_batch"), [("model", False), ("metrics", False), ("loss", True)])
def test_a_smaller_batch_is_advised_only_where_a_batch_took_the_memory(tmp_path, hook, blames_the_batch):
    options = {"habits": ["allocate"], "during": hook}
    with pytest.raises(orchestrator.TrainingError, match="allocate") as caught:
        orchestrator.run(
            toy("parental.py:Parent", tmp_path, options, training={"micro_batch_size": 8}), in_process=True
        )
    assert ("training.micro_batch_size" in str(caught.value)) == blames_the_batch
    assert ("what the model needs" in str(caught.value)) != blames_the_batch
