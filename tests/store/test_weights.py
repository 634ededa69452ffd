import io
import resource
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from orchestrator import InputError
from orchestrator.engine.model_init import matching_weights
from orchestrator.storage.paths import StoragePath
from orchestrator.store.background import HostCopy
from orchestrator.store.packing import PACKED
from orchestrator.store.weights import check_storable, distinct_weights, load_weights, read_weights, write_weights
from orchestrator.tasks.casting import cast_weights
from tests.support.runs import toy
from tests.support.stateful import INPUTS, MODELS, Counting, Spectral, Stateful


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


@pytest.mark.parametrize("kind", MODELS)
def test_state_of_any_kind_resumes_and_comes_back_as_a_plain_loop_leaves_it(ranks, tmp_path, kind):
    config = toy("stateful.py:Stateful", tmp_path, {"kind": kind}, training={"seed": 3})
    assert ranks.train(config, 1, stop_after=2).steps < 6
    ranks.train(config, 2)

    torch.manual_seed(3)
    task = Stateful(kind)
    plain = task.model().double()
    if kind == "complex":
        plain.weight.data = plain.weight.data.cdouble()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(6):
        optimizer.zero_grad()
        (task.loss(plain, [INPUTS]).total / 8).backward()
        optimizer.step()
        task.after_step(plain, step)

    loaded = cast_weights(task.model(), "float64")
    load_weights(loaded, StoragePath.of(tmp_path / "model.safetensors"))
    found, expected = loaded.state_dict(), plain.state_dict()
    if kind == "extra state":
        assert found["_extra_state"].pop("unit") == expected["_extra_state"].pop("unit")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def with_buffer(tensor):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("table", tensor)
    return model


def with_notes(notes):
    model = Counting()
    model.notes = notes
    return model


def with_a_key_that_it_cannot_load():
    model = torch.nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda module, state, *_: state.update({"weight.absmax": torch.ones(1)}))
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize("dtype", ["complex128", "complex64", "bool", "uint16", "float8_e4m3fn", "float8_e8m0fnu"])
@pytest.mark.parametrize("shape", [(), (0, 2), (300, 1000)])
def test_a_buffer_of_any_type_comes_back(tmp_path, dtype, shape):
    saved, loaded = (with_buffer(torch.full(shape, value).to(getattr(torch, dtype))) for value in (2.0, 0.0))
    check_storable(saved)
    save_weights(saved, tmp_path / "w", step=1)
    load_weights(loaded, StoragePath.of(tmp_path / "w"))
    assert loaded.table.dtype == saved.table.dtype and loaded.table.tolist() == saved.table.tolist()


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: torch.nn.LazyLinear(2), "weight is lazy"),
        (lambda: torch.nn.Linear(2, 2, device="meta"), "weight is on the meta"),
        (lambda: with_buffer(torch.eye(2).to_sparse()), "table is sparse"),
        (lambda: with_buffer(torch.ones(2).expand(3, 2)), "table is an expanded"),
        (lambda: with_notes({"mean": np.zeros(2)}), "_extra_state.*numpy"),
        (lambda: with_notes({"call": lambda: 1}), "_extra_state.*pickled"),
        (with_a_key_that_it_cannot_load, "weight.absmax"),
    ],
)
def test_state_that_would_not_come_back_is_refused_before_training(build, named):
    with pytest.raises(InputError, match=named):
        check_storable(build())


def test_a_trained_parameter_that_is_not_saved_is_named_and_a_frozen_one_is_not():
    model = torch.nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("bias"))
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.clear())
    with pytest.warns(UserWarning, match="restore bias,"):
        check_storable(model)
    model.bias.requires_grad_(False)
    with warnings.catch_warnings(action="error"):
        check_storable(model)


def test_the_check_leaves_no_trace_in_the_model_or_the_generators():
    def on_load(module, keys):
        module.notes["history"].append(torch.rand(1))
        module.weight.detach().zero_()
        module.large.zero_()

    model = torch.nn.Sequential(Counting(), torch.nn.utils.spectral_norm(torch.nn.Linear(4, 4)))
    model[0].register_buffer("large", torch.ones(1000, 1000))
    model[0].register_load_state_dict_post_hook(on_load)
    model(torch.ones(4))  # which leaves a weight that cannot be deep-copied
    weights, generator = [parameter.clone() for parameter in model.parameters()], torch.get_rng_state()
    check_storable(model)
    assert all(map(torch.equal, model.parameters(), weights)) and torch.equal(torch.get_rng_state(), generator)
    assert model[0].notes["history"] == [] and model[0].large.all()


def test_the_check_touches_no_second_copy_of_a_large_model():
    model, page = with_buffer(torch.empty(1 << 26)), resource.getpagesize()
    resident = []

    def measure(*_):
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * page)

    model.register_load_state_dict_post_hook(measure)
    measure()
    check_storable(model)
    assert len(resident) == 2 and resident[1] - resident[0] < model.table.nbytes / 4


def test_packed_state_is_there_for_a_run_that_starts_from_it(tmp_path):
    saved, loaded = (cast_weights(torch.nn.Sequential(Counting(), Spectral()), "float64") for _ in range(2))
    saved[0].notes["unit"] = "feet"
    save_weights(saved, tmp_path / "w", step=1)
    matching, notes = matching_weights(loaded, read_weights(StoragePath.of(tmp_path / "w")), "w")
    loaded.load_state_dict(matching)
    assert len(notes) == 1
    assert loaded[0].notes["unit"] == "feet" and torch.equal(loaded[1].weight, saved[1].weight)


def test_packed_state_that_would_run_code_is_refused(tmp_path):
    torch.save({"_extra_state": np.zeros(1)}, file := io.BytesIO())
    safetensors.torch.save_file({PACKED: torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}, tmp_path / "w")
    with pytest.raises(InputError, match="running code"):
        load_weights(Counting(), StoragePath.of(tmp_path / "w"))
