"""What is done with a task's data before training: it leaves no trace, refuses nothing sound, and warns."""

import numpy as np
import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.config.loading import load_config
from orchestrator.planning.task_info import inspect_task, load_new_task
from tests.support import plain
from tests.support.own_data import ROWS
from tests.support.runs import toy, weights

HALVES = [[0, 1, 2, 3], [4, 5, 6, 7]]


def config_for(task, output, options=None, **training):
    training = {"duration": "2 steps", "global_batch_size": 4, "shuffle": False} | training
    return toy(f"own_data.py:{task}", output, options, training=training)


def inspected(*arguments, **training):
    config, _ = load_config(config_for(*arguments, **training))
    return inspect_task(load_new_task(config), config)


def plain_loop(batches):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plain.train(model, optimizer, lambda rows: model(ROWS[rows].double()).square().mean(), batches)
    return model


@pytest.mark.parametrize("kept", ["nowhere", "by the task", "in a global"])
def test_each_loader_process_opens_a_lazy_file_itself(tmp_path, kept):
    orchestrator.run(config_for("OpensLate", tmp_path, {"kept": kept}, loader_processes=2), in_process=True)
    assert plain.largest_difference(weights(tmp_path), plain_loop(HALVES).state_dict()) < 1e-12


def test_a_scratch_copy_fetches_without_opening_what_a_global_holds(tmp_path):
    config, _ = load_config(config_for("OpensLate", tmp_path, {"kept": "in a global"}, loader_processes=1))
    with load_new_task(config).scratch() as scratch:
        examples = scratch.examples("train")
        assert torch.equal(examples.batch(np.array([3, 1]), epoch=0), ROWS[[3, 1]])
        assert examples.dataset.opened_by is None


def test_a_fault_in_a_forked_sample_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"^Fetching .*own_data\.py:\d+: KeyError: 'absent'$"):
        inspected("Draws", tmp_path, {"draw": "absent"}, loader_processes=1)


def test_a_held_out_stream_that_can_be_read_once_is_whole_in_every_evaluation(tmp_path):
    config, _ = load_config(config_for("ReadsOnce", tmp_path))
    loaded = load_new_task(config)
    assert inspect_task(loaded, config).warnings == []
    assert torch.equal(loaded.examples("train").batch(np.arange(8), epoch=0), ROWS)
    for _ in range(2):
        assert torch.equal(loaded.examples("validation").batch(np.arange(8), epoch=0), -ROWS)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stream_that_can_be_read_once_trains_from_its_first_example(ranks, tmp_path, workers):
    ranks.train(config_for("ReadsOnce", tmp_path), workers)
    assert plain.largest_difference(weights(tmp_path), plain_loop(HALVES).state_dict()) < 1e-12


def test_a_stream_that_the_checks_use_up_is_warned_of(tmp_path):
    [warning] = inspected("ReadsOnce", tmp_path, {"is_global": True}).warnings
    assert "read only once" in warning


def test_a_collate_that_fails_on_the_first_two_examples_trains(tmp_path):
    orchestrator.run(config_for("Gaps", tmp_path, {"missing": [0, 1]}), in_process=True)
    assert plain.largest_difference(weights(tmp_path), plain_loop([[2, 3], HALVES[1]]).state_dict()) < 1e-12


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_collate_that_fails_only_on_a_micro_batch_is_told_so(tmp_path, loaders):
    config = config_for("Gaps", tmp_path, {"missing": [2, 3]}, micro_batch_size=2, loader_processes=loaders)
    with pytest.raises(InputError, match=r"Gaps\.collate .*IndexError.*global batch of 4.*training\.micro_batch_size"):
        orchestrator.run(config, in_process=True)


def test_examples_of_unequal_shapes_are_refused_unless_they_are_taken_one_at_a_time(tmp_path):
    for size in ("global_batch_size", "micro_batch_size"):
        assert inspected("Ragged", tmp_path, **{size: 1}).warnings == []
    with pytest.raises(InputError, match="equal size"):
        inspected("Ragged", tmp_path)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["nested", "compressed"])
def test_a_check_that_a_layout_does_not_allow_is_skipped(tmp_path, layout):
    assert inspected("Layouts", tmp_path, {"layout": layout}, precision="float32").warnings == []


@pytest.mark.parametrize("workers", [1, 2])
def test_float32_in_a_batch_object_and_in_the_loss_trains_in_float64(ranks, tmp_path, workers):
    ranks.train(config_for("Graphs", tmp_path), workers)
    assert plain.largest_difference(weights(tmp_path), plain_loop(HALVES).state_dict()) < 1e-12


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        ("numpy", "dataset.numpy"),
        ("torch", "dataset.torch"),
        ("in a transform", "dataset.steps[0]"),
        ("rarely", "dataset.numpy"),
        ("in a global", "GLOBAL_GENERATOR"),
        ("a counter", "dataset.calls"),
        ("seeded for each example", None),
        ("the global ones", None),
    ],
)
def test_state_that_each_process_would_repeat_is_named(tmp_path, draw, name):
    info = inspected("Draws", tmp_path, {"draw": draw})
    assert info.warnings == []
    assert [f"advances {name}. " in warning for warning in info.state_warnings] == [True] * bool(name)


@pytest.mark.parametrize(("loaders", "workers", "expected"), [(2, 1, 1), (0, 2, 1), (2, 2, 1), (0, 1, 0)])
def test_the_plan_names_a_datasets_generator_where_processes_copy_it(tmp_path, loaders, workers, expected):
    config = config_for("Draws", tmp_path, {"draw": "numpy"}, loader_processes=loaders)
    config["resources"]["workers"] = workers
    assert sum("dataset.numpy" in warning for warning in orchestrator.plan(config).warnings) == expected


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("seconds apart", "batch[0]"),
        ("start and end", "batch[0], batch[2]"),
        ("two columns", "batch[0]"),
        ("too large", "batch[0]"),
        ("too fine", "batch[0]"),
        *((kind, None) for kind in ("normal", "amounts", "times far apart", "probabilities", "the same twice")),
    ],
)
def test_a_cast_is_warned_of_only_where_it_loses_differences(tmp_path, kind, names):
    warnings = inspected("Float64", tmp_path, {"kind": kind}, precision="float32").warnings
    assert [f"digits of {names}, whose" in warning for warning in warnings] == [True] * bool(names)
    assert inspected("Float64", tmp_path, {"kind": kind}, precision="float64").warnings == []
