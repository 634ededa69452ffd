import pytest

pytest.register_assert_rewrite("tests.ports.comparison")

from tests.ports.comparison import Comparison  # noqa: E402


@pytest.fixture
def port(ranks, tmp_path):
    return Comparison(ranks, tmp_path)
