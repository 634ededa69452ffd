import random
from itertools import chain, count, islice

import pytest
import torch
from torch.utils.data import default_collate

import orchestrator
from orchestrator import InputError
from orchestrator.engine import stream_exchange
from tests.support import plain
from tests.support.runs import column, job_for, toy, weights
from tests.support.streamed import HELD_OUT, Contrasted, Points, interleaved, point, rows_read

SIZES = [7, 0, 12, 1, 5, 0, 9]
TOTAL = sum(SIZES)


def config_for(folder, options=None, sizes=SIZES, task="Points", run="run", evaluation=None, **training):
    (folder / "sizes").write_text(" ".join(map(str, sizes)))
    options = {"folder": str(folder)} | (options or {})
    return toy(f"streamed.py:{task}", folder / run, options, training=training, evaluation=evaluation or {})


def passes(config):
    stream = Points(**config["task"]["options"]).dataset("train")
    return (list(stream.as_trained(0, epoch)) for epoch in count())


def assert_is_plain_loop(config, folder, batches, task=Points):
    torch.manual_seed(0)
    model = (task := task(folder)).model().double()

    def mean_loss(examples):
        batch = default_collate(examples)
        if isinstance(task, Contrasted):
            return task.joint_loss(model, task.embed(model, batch)).total / len(examples)
        return task.loss(model, batch).total / len(examples)

    losses = plain.train(model, torch.optim.SGD(model.parameters(), 0.1), mean_loss, batches)
    assert column(config["output"], "train_loss") == pytest.approx(losses, abs=1e-12)
    assert plain.largest_difference(weights(config["output"]), model.state_dict()) < 1e-12
    return model


def cut(examples, sizes):
    examples = iter(examples)
    return [list(islice(examples, size)) for size in sizes]


@pytest.mark.parametrize(("shards", "batch"), [(16, 16), (64, 64)])
def test_4_workers_read_a_stream_once_and_a_resume_on_3_reads_little_of_it(ranks, tmp_path, shards, batch):
    sizes = random.Random(0).choices(range(640 // shards, 1920 // shards), k=shards)
    total, steps = sum(sizes), sum(sizes) // batch
    whole, broken = (
        config_for(tmp_path, sizes=sizes, run=run, global_batch_size=batch, duration=f"{steps} steps") for run in "ab"
    )
    ranks.train(whole, 4)
    read = rows_read(tmp_path)
    assert read.total() <= 1.1 * total
    assert max(read.values()) < 0.4 * total

    assert ranks.train(broken, 4, stop_after=round(0.9 * steps)).status == "interrupted"
    rows_read(tmp_path)
    ranks.train(broken, 3)
    assert rows_read(tmp_path).total() < 0.2 * total
    batches = cut(next(passes(whole)), [batch] * steps)
    for config in (whole, broken):
        assert_is_plain_loop(config, tmp_path, batches)


@pytest.mark.parametrize(
    "training",
    [
        {"micro_batch_size": 5},  # a third worker is idle
        {"micro_batch_size": 3, "loader_processes": 2},
        {"micro_batch_size": 2, "sharding": "full"},
    ],
)
def test_random_uneven_shards_give_the_plain_loop_over_passes_and_resumes(ranks, tmp_path, training):
    config = config_for(tmp_path, {"lanes": 3, "noise": "global"}, duration="11 steps", **training)
    ranks.train_in_parts(config, 2, 1, 3, steps=3)
    assert_is_plain_loop(config, tmp_path, cut(chain.from_iterable(passes(config)), [8] * 11))


@pytest.mark.parametrize(("sizes", "options", "lanes"), [(SIZES, {}, 1), (SIZES, {"lanes": 20}, 7), ([0, 3], {}, 1)])
def test_without_shuffling_the_shards_are_opened_as_listed(ranks, tmp_path, sizes, options, lanes):
    ranks.train(config := config_for(tmp_path, options, sizes, shuffle=False), 3)
    one = list(interleaved([[point(shard, row) for row in range(size)] for shard, size in enumerate(sizes)], lanes))
    assert_is_plain_loop(config, tmp_path, cut(one * 16, [8] * 6))


def test_loader_processes_divide_the_reading_and_do_not_read_past_the_run(ranks, tmp_path):
    config = config_for(tmp_path, {"lanes": 4}, [20] * 8, duration="20 steps", loader_processes=2)
    job = job_for(config, 2)
    rows_read(tmp_path)
    ranks.run(job)
    *of_checks, first, second, third, fourth = sorted(rows_read(tmp_path).values())
    assert ([first, second, third, fourth], of_checks) == ([40] * 4, [8, 8])


def test_the_order_goes_on_through_stages_and_a_joint_loss_sees_it(ranks, tmp_path):
    stages = [{"size": 4, "until": "12 examples"}, {"size": 10}]
    config = config_for(tmp_path, {"lanes": 2}, task="Contrasted", global_batch_size=stages, micro_batch_size=3)
    config["optimizer"]["scale_lr"] = {"rule": "none"}
    ranks.train_in_parts(config, 3, 2)
    batches = cut(chain.from_iterable(passes(config)), [4, 4, 4, 10, 10, 10])
    assert_is_plain_loop(config, tmp_path, batches, Contrasted)


def test_a_smaller_micro_batch_after_running_out_of_memory_leaves_the_order_alone(tmp_path):
    config = config_for(tmp_path, {"lanes": 3}, task="Cramped") | {"checkpoints": {"every": "2 steps"}}
    assert [one.micro_batch_size for one in orchestrator.run(config, in_process=True).restarts] == [4, 2]
    assert_is_plain_loop(config, tmp_path, cut(chain.from_iterable(passes(config)), [8] * 6))


def test_a_resume_opens_every_lane_in_its_first_step_and_no_other_shard(ranks, tmp_path):
    config = config_for(tmp_path, {"lanes": 6}, [9] * 20, global_batch_size=2, duration="40 steps", shuffle=False)
    ranks.train(config, 1, stop_after=36)  # the first 6 shards, and 3 rows of each of the next 6
    job = job_for(config, 2)
    rows_read(tmp_path)
    ranks.run(job, stop_after=1)
    assert rows_read(tmp_path).total() == 6 * (3 + 1) + 8  # the probe reads 8


def test_a_collate_that_needs_a_larger_micro_batch_is_told_from_a_fault(ranks, tmp_path):
    with pytest.raises(InputError, match=r"raise training\.micro_batch_size"):
        ranks.train(config_for(tmp_path, task="Picky", micro_batch_size=1), 1)


def test_a_reproducible_run_in_phases_has_the_same_bits_on_any_workers(ranks, tmp_path):
    options, training = {"lanes": 3, "noise": "global"}, {"reproducible": True, "precision": "float32"}
    one, many = (config_for(tmp_path, options, task="InTurns", run=run, **training) for run in "ab")
    ranks.train(one, 1)
    ranks.train_in_parts(many, 3, 2, as_on_a_gpu=True)
    assert plain.largest_difference(weights(one["output"]), weights(many["output"])) == 0


@pytest.mark.parametrize(("options", "drop_last"), [({}, False), ({"lengths": SIZES}, True)])
def test_an_epoch_is_a_pass_whose_length_is_given_or_counted_once(ranks, tmp_path, options, drop_last):
    config = config_for(tmp_path, {"lanes": 2} | options, duration="2 epochs", drop_last=drop_last)
    job = job_for(config, 2)
    assert rows_read(tmp_path).total() == 2 * 8 + (0 if options else TOTAL)
    assert ranks.run(job, stop_after=3).status == "interrupted"
    assert rows_read(tmp_path).total() < TOTAL
    ranks.train(config, 3)
    sizes = [8] * 4 + [2] * (not drop_last)
    assert_is_plain_loop(config, tmp_path, [batch for one in islice(passes(config), 2) for batch in cut(one, sizes)])
    assert ("to count an epoch" in " ".join(str(orchestrator.plan(config | {"output": "new"})).split())) != bool(
        options
    )


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_held_out_shards_are_evaluated_once_in_order_and_divided_among_the_workers(ranks, tmp_path, sharding):
    evaluation = {"batch_size": 4, "every": "6 steps"}
    job = job_for(config := config_for(tmp_path, {"held_out": True}, evaluation=evaluation, sharding=sharding), 3)
    assert rows_read(tmp_path, "validation").total() == sum(HELD_OUT) + 2
    result = ranks.run(job)
    assert max(rows_read(tmp_path, "validation").values()) < sum(HELD_OUT)
    model = assert_is_plain_loop(config, tmp_path, cut(chain.from_iterable(passes(config)), [8] * 6))
    inputs, targets = default_collate([point(shard, row) for shard, size in enumerate(HELD_OUT) for row in range(size)])
    assert result.final["val_loss"] == pytest.approx((model(inputs) - targets).square().mean().item(), abs=1e-12)
    assert result.test["test_weighted"] == pytest.approx(sum(place * one.item() for place, one in enumerate(targets)))


@pytest.mark.parametrize(
    ("fault", "processes", "error", "words"),
    [
        ("raise", 0, InputError, r"row 5 .* shard data/train-2 of Points.dataset\('train'\) failed at .*streamed.py"),
        ("raise", 1, InputError, r"row 5 .* shard data/train-2 .*KeyError"),
        ("exit", 1, orchestrator.TrainingError, "loader process ended while it read shard data/train-2"),
        ("by rank", 0, InputError, "other shards on a worker"),
    ],
)
def test_a_fault_in_reading_names_its_place(ranks, tmp_path, fault, processes, error, words):
    with pytest.raises(error, match=words):
        ranks.train(config_for(tmp_path, {"fault": fault}, loader_processes=processes), 2)


def test_a_bad_row_that_is_only_read_ahead_fails_nothing(ranks, tmp_path):
    options, training = {"fault": "raise", "lanes": 2}, {"shuffle": False, "loader_processes": 1}
    config = config_for(tmp_path, options, [40, 0, 12], global_batch_size=4, **training)
    assert ranks.train(config, 2, stop_after=3).steps == 3


def test_a_loss_that_is_not_finite_names_the_rows_of_its_step(ranks, tmp_path):
    result = ranks.train(config_for(tmp_path, {"fault": "nan"}, shuffle=False), 2, as_on_a_gpu=True)
    assert "at step 2" in result.reason
    assert "row 5 of shard data/train-2" in result.reason


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ([*SIZES, 4], {}, "another list of shards"),
        (SIZES, {"lanes": 2}, "had lanes=1"),
        ([7, 0, 8, 1, 5, 0, 9], {}, "train-2 has 8 examples, but this run has taken 9"),
    ],
)
def test_a_checkpoint_is_refused_where_its_place_would_mean_something_else(ranks, tmp_path, sizes, options, words):
    ranks.train(config_for(tmp_path, shuffle=False), 1, stop_after=2)
    with pytest.raises(InputError, match=words):
        ranks.train(config_for(tmp_path, options, sizes, shuffle=False), 2)


def test_a_checkpoint_of_other_data_has_no_place_in_the_stream(ranks, tmp_path):
    ranks.train(toy("streamed.py:Listed", tmp_path / "run", config_for(tmp_path)["task"]["options"]), 1, stop_after=2)
    with pytest.raises(InputError, match="was no ShardedStream"):
        ranks.train(config_for(tmp_path), 1)


def test_a_place_in_a_newer_format_is_refused(tmp_path, monkeypatch):
    def run(steps):
        orchestrator.run(config_for(tmp_path, duration=f"{steps} steps"), in_process=True, extend=steps > 1)

    with monkeypatch.context() as patch:
        patch.setattr(stream_exchange, "STATE_VERSION", 2)
        run(1)
    with pytest.raises(InputError, match="format version 2"):
        run(2)


def test_an_extended_run_goes_on_in_the_stream_and_other_shards_are_refused_before_it_starts(tmp_path):
    orchestrator.run(config_for(tmp_path, {"lanes": 2}, duration="3 steps"), in_process=True)
    with pytest.raises(InputError, match="it had 7 shards, and has 6 shards now"):
        orchestrator.run(config_for(tmp_path, {"lanes": 2}, SIZES[:-1]), in_process=True, extend=True)
    orchestrator.run(config := config_for(tmp_path, {"lanes": 2}), in_process=True, extend=True)
    assert_is_plain_loop(config, tmp_path, cut(chain.from_iterable(passes(config)), [8] * 6))


def test_the_plan_warns_of_a_read_that_is_not_seeded_and_refuses_an_empty_stream(tmp_path):
    for noise in ("global", "unseeded"):
        plan = orchestrator.plan(config_for(tmp_path, {"noise": noise}))
        assert any("other examples each time" in one for one in plan.warnings) == (noise == "unseeded")
    assert "7 shards, 1 at a time" in " ".join(str(plan).split())
    with pytest.raises(InputError, match="has no examples"):
        orchestrator.plan(config_for(tmp_path, sizes=[0, 0]))
