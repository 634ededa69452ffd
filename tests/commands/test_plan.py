import math
import re

import pytest

import orchestrator
from orchestrator import InputError
from tests.support.runs import toy


@pytest.fixture
def plan(tmp_path):
    def plan(overrides, task="Points", size=12_800):
        return orchestrator.plan(toy(task, tmp_path / "run", {"size": size}), overrides)

    return plan


def words(plan):
    return " ".join(str(plan).split())


PER_WORKER = {
    "training.global_batch_size": None,
    "training.per_worker_batch_size": 32,
    "training.duration": "12800 examples",
    "optimizer.warmup": "6400 examples",
    "optimizer.scale_lr": {"rule": "linear", "from_batch_size": 32},
    "resources.workers": 4,
}


def test_a_batch_per_worker_scales_the_rate_and_keeps_the_warm_up_in_examples(plan, tmp_path):
    made = plan(PER_WORKER)
    assert (made.global_batch_size, made.lr, made.warmup_steps, made.total_steps) == (128, 0.4, 50, 100)
    assert "128 = 4 workers × accumulation 1 × micro-batch 32" in words(made)
    assert re.search(r"0.4 = 0.1 × \(128 / 32\)\D+linear", words(made))
    assert "50 steps = 6,400 examples = 0.5 epochs" in words(made)
    assert re.search(r"On 8 workers\D+256\D+0.8\D+25 steps", words(made))
    assert not (tmp_path / "run").exists()


def test_a_global_batch_keeps_rate_and_warm_up_on_any_workers(plan):
    for workers in (1, 4):
        made = plan({"resources.workers": workers, "optimizer.warmup": "100 steps", "training.duration": "1 epoch"})
        assert (made.lr, made.warmup_steps, made.total_steps, made.micro_batch_size) == (0.1, 100, 1600, 8 // workers)


@pytest.mark.parametrize(("name", "lr"), [("sgd", 0.4), ("torch.optim:SGD", 0.4), ("adamw", 0.1 * math.sqrt(4))])
def test_the_automatic_rule_is_linear_for_sgd_and_otherwise_the_square_root(plan, name, lr):
    assert plan({"optimizer.name": name, "optimizer.scale_lr.from_batch_size": 2}).lr == pytest.approx(lr)


@pytest.mark.parametrize(("warmup", "steps"), [("3 steps", 3), ("1.5 epochs", 3), ("19 examples", 4), ("25%", 5)])
def test_a_warm_up_may_be_in_any_unit(plan, warmup, steps):
    assert plan({"optimizer.warmup": warmup, "training.duration": "10 epochs"}, size=10).warmup_steps == steps


def test_wsd_decays_over_the_last_fifth_unless_told_otherwise(plan):
    wsd = {"optimizer.schedule": "wsd", "training.duration": "100 steps"}
    assert (plan(wsd).decay_steps, plan(wsd | {"optimizer.decay": "80 examples"}).decay_steps) == (20, 10)


def test_tokens_need_a_task_of_fixed_length(plan):
    assert plan({"training.duration": "1k tokens"}, task="FixedLength").total_steps == math.ceil(1000 / 16 / 8)
    for key in ("training.duration", "checkpoints.every"):
        with pytest.raises(InputError, match=f"override: {key}: .*tokens_per_example"):
            plan({key: "1k tokens"})


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ({"training.global_batch_size": 4096, "optimizer.scale_lr.from_batch_size": 32}, "far beyond the evidence"),
        ({"training.global_batch_size": 10_000, "optimizer.scale_lr.from_batch_size": 4096}, "far beyond the evidence"),
        (PER_WORKER | {"optimizer.warmup": "10 steps"}, "optimizer.warmup .* 1,280 examples"),
        (PER_WORKER | {"optimizer.scale_lr": None}, "Add optimizer.scale_lr"),
        ({"resources.workers": 2, "training.micro_batch_size": 8}, "1 of 2 .*idle"),
        ({"optimizer.schedule": "wsd", "optimizer.warmup": "50%", "optimizer.decay": "5 steps"}, "3 .*decay.* 5"),
        ({"optimizer.warmup": "7 steps"}, "never reaches its peak"),
        ({"training.global_batch_size": 20_000}, "20,000 .* 12,800"),
    ],
)
def test_it_warns(plan, overrides, warning):
    assert re.search(warning, " ".join(plan(overrides).warnings))


def test_a_sound_config_gets_no_warning(plan):
    assert plan({"training.global_batch_size": 1024, "optimizer.scale_lr.from_batch_size": 32}).warnings == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.options.sise": 1}, r"task.options.sise .*Points.* size\?"),
        ({"task.options.size": 0}, "has no examples"),
        ({"task.options.size": -1}, r"Points.dataset\('train'\) failed at .*toys.py:\d+: RuntimeError"),
        ({"optimizer.options.momentun": 1}, "Did you mean momentum?"),
        ({"optimizer.options.momentum": -1}, "Invalid momentum"),
        ({"optimizer.name": "torch.optim:Adamw"}, "Did you mean AdamW?"),
        ({"optimizer.name": "torch.optim:LBFGS"}, "needs no closure"),
        ({"optimizer.name": "torch.nn:Linear"}, "not a torch.optim.Optimizer"),
        ({"evaluation.monitor": "val_accuracy"}, "does not report val_accuracy"),
        ({"task.options.validation": 0, "evaluation.early_stopping.patience": 1}, "no validation data"),
    ],
)
def test_what_would_fail_on_a_worker_is_refused_on_the_driver(plan, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(overrides)


def test_a_value_that_only_a_module_imported_later_logs_may_be_monitored(tmp_path):
    (tmp_path / "layers.py").write_text("def note():\n    from orchestrator import log\n    log('size', 1)\n")
    loss = "    def loss(self, model, batch):\n        from layers import note\n"
    hooks = "    model = None\n    dataset = lambda self, split: [float(len(split))] * 4\n"
    (tmp_path / "task.py").write_text(f"from orchestrator import Task\nclass Mine(Task):\n{hooks}{loss}")
    config = {
        "task": {"name": f"{tmp_path}/task.py:Mine"},
        "training": {"duration": "1 epoch"},
        "output": tmp_path / "run",
    }
    assert "lowest val_size" in words(orchestrator.plan(config, {"evaluation": {"monitor": "val_size", "mode": "min"}}))


def test_the_driver_builds_no_model(plan):
    assert plan({}, task="TooLargeToBuild").total_steps == 6


def test_generated_splits_that_coincide_are_pointed_out(plan):
    assert "train and validation" in plan({}, task="Leaky").warnings[0]


def test_examples_that_cannot_be_collated_are_refused_on_the_driver(plan):
    with pytest.raises(InputError, match=r"collating .* train"):
        plan({}, task="Ragged")


def test_an_uneven_split_is_spelt_out(plan):
    made = plan({"training.global_batch_size": 64, "resources.workers": 3})
    assert re.search(r"64 = 2\D+22 \+ 1\D+20\D+3 workers\D+1\.", words(made))


def test_the_rate_is_scaled_to_the_batch_that_is_really_taken(plan):
    assert plan({"training.global_batch_size": 800, "optimizer.scale_lr.from_batch_size": 10}, size=20).lr == 0.2


def test_members_that_would_be_ignored_or_hidden_are_named(plan):
    [warning] = plan({}, task="Misnamed").warnings
    assert re.match(r"Misnamed.collate_fn .* collate\?", warning)
    with pytest.raises(InputError, match="hides its method model"):
        plan({"task.options.hides": True}, task="Misnamed")


@pytest.mark.parametrize(("size", "examples"), [("128 tokens", 8), ("0.15k tokens", 9), ("8 examples", 8)])
def test_a_batch_in_tokens_is_the_nearest_number_of_examples(tmp_path, size, examples):
    optimizer = {"scale_lr": {"rule": "linear", "from_batch_size": "32 tokens"}}
    plan = orchestrator.plan(toy("FixedLength", tmp_path, training={"global_batch_size": size}, optimizer=optimizer))
    assert (plan.global_batch_size, plan.lr) == (examples, pytest.approx(0.1 * examples / 2))
    assert f"That is {examples * 16} tokens" in " ".join(str(plan).split())


@pytest.mark.parametrize(("task", "words"), [("Points", "fixed tokens_per_example"), ("FixedLength", "less than one")])
def test_a_batch_in_tokens_that_means_nothing_is_refused(tmp_path, task, words):
    with pytest.raises(InputError, match=words):
        orchestrator.plan(toy(task, tmp_path, training={"global_batch_size": "8 tokens"}))


@pytest.mark.parametrize("word", ["no", "Off", "false"])
def test_a_word_for_false_is_not_passed_on_as_text_that_is_true(tmp_path, word):
    config = toy("Points", tmp_path, optimizer={"name": "adam", "options": {"amsgrad": word}})
    with pytest.raises(InputError, match=r"amsgrad.* is text"):
        orchestrator.plan(config)
