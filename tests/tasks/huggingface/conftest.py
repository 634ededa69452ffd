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


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.save_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def experts(tmp_path_factory, llama):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}
    return tiny.save_like(tmp_path_factory.mktemp("experts"), llama, "qwen3_moe", **sizes)


@pytest.fixture
def base(request):
    """The folder of the model that the test's parameter names."""
    return request.getfixturevalue(request.param)
