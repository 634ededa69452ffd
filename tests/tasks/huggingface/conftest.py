import pytest

from tests.tasks.huggingface import tiny


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def base(request):
    """The folder of the model that the test's parameter names."""
    return request.getfixturevalue(request.param)
