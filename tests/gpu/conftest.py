import gc
import os
from unittest.mock import patch

import pytest
import torch

from orchestrator import compat
from tests.tasks.huggingface.conftest import llama  # noqa: F401


@pytest.fixture(autouse=True)
def _own_environment():
    """A command that is invoked in this process sets the mask, as it would for a process of its own."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run on a GPU collects garbage several times. As in the command line, that leaves the imports out."""
    compat.import_compiler()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _workspaces():
    """cuBLAS keeps a workspace for each thread. Made later, one could split a block that a test needs whole."""
    if torch.cuda.is_available():
        torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
