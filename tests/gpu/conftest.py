import os
from unittest.mock import patch

import pytest

from tests.tasks.huggingface.conftest import llama  # noqa: F401


@pytest.fixture(autouse=True)
def _own_environment():
    """A command that is invoked in this process sets the mask, as it would for a process of its own."""
    with patch.dict(os.environ):
        yield
