import pytest
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2.api.exceptions import WorkerGroupError
from torch.distributed import DistBackendError

from orchestrator.launch.ray_backend.trainer import Lost, interpret_failure

PEER = RuntimeError("Connection closed by peer")
DEAD = WorkerHealthCheckFailedError("A worker health check failed.", OSError())


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ({0: PEER, 2: DEAD}, Lost([2])),
        ({0: PEER, 2: PEER}, Lost([1])),
        ({0: PEER}, Lost([])),
        ({0: PEER, 1: ImportError("no torch")}, Lost([1], "ImportError: no torch")),
        ({1: DistBackendError("Duplicate GPU detected")}, Lost([], "DistBackendError: Duplicate GPU detected")),
    ],
)
def test_the_rank_at_fault_is_told_from_its_peers_and_a_real_cause_is_kept(failures, expected):
    assert interpret_failure(WorkerGroupError("", failures), workers=3) == expected
