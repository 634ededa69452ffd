import pytest
import safetensors.torch
import torch

from orchestrator import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoint_writer import HostCopy
from orchestrator.store.checkpoints import check_storable, distinct_weights, load_weights, write_weights


def save_weights(model, path, step):
    write_weights(HostCopy().take(distinct_weights(model)), path, step)


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def slices_of_one_storage():
    flat = torch.randn(12)
    return torch.nn.ParameterList([flat[:4], flat[4:].view(2, 4).T])


@pytest.mark.parametrize("build", [tied, slices_of_one_storage])
def test_weights_that_share_memory_come_back_whole(tmp_path, build):
    saved, loaded = build(), build()
    save_weights(saved, tmp_path / "w", step=1)
    load_weights(loaded, StoragePath.of(tmp_path / "w"))
    assert all(torch.equal(a, b) for a, b in zip(saved.parameters(), loaded.parameters(), strict=True))


def test_safetensors_itself_loads_our_tied_weights(tmp_path):
    saved, loaded = tied(), tied()
    save_weights(saved, tmp_path / "w", step=1)
    safetensors.torch.load_model(loaded, tmp_path / "w")
    assert torch.equal(loaded[1].weight, saved[0].weight)


def test_weights_are_as_readable_as_any_other_file(tmp_path):
    save_weights(tied(), tmp_path / "w", step=1)
    (tmp_path / "other").touch()
    assert (tmp_path / "w").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_weights_of_another_model_are_refused_with_the_key(tmp_path):
    save_weights(torch.nn.Linear(2, 2), tmp_path / "w", step=1)
    with pytest.raises(InputError, match="size mismatch for weight"):
        load_weights(torch.nn.Linear(3, 2), StoragePath.of(tmp_path / "w"))


def test_a_lazy_model_is_refused_before_training():
    with pytest.raises(InputError, match="lazy"):
        check_storable(torch.nn.LazyLinear(2))
