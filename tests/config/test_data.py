import pytest

from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from tests.support.runs import DIGITS


@pytest.mark.parametrize(
    ("typed", "sizes"),
    [("64, 32", [64, 32]), ("16,32,64", [16, 32, 64]), ("1,024", [1024]), ("16,384", [16384]), ("256", [256])],
)
def test_sizes_may_be_typed_without_brackets(typed, sizes):
    config, _ = load_config(DIGITS, [f"task.options.hidden_sizes={typed}", f"tune.batch_sizes={typed}"])
    assert config.task.options["hidden_sizes"] == config.tune.batch_sizes == sizes


@pytest.mark.parametrize("key", ["task.options.hidden_sizes", "tune.batch_sizes"])
def test_sizes_that_could_be_one_number_are_refused(key):
    with pytest.raises(InputError, match=r"\[256, 128\] or 256128"):
        load_config(DIGITS, [f"{key}=256,128"])
