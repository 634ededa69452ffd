"""What the page shows of runs and searches, in a real browser."""

import io
import json
import math
import re
import shutil
from base64 import b64decode
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import orchestrator
from orchestrator import TrainingError
from orchestrator.reporting.page import gallery
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from orchestrator.store.media import MediaWriter, as_media
from orchestrator.store.records import Baseline, Restart, TrainLonger, Usage
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder
from tests.reporting.page.pages import STORED, chart, middle, ticks, with_rows
from tests.support.browser import PHONE
from tests.support.runs import toy

HOSTILE = "</script></title></pre><img src=x onerror=\"document.title='run'\"> '{{ 7*7 }} $\\frac{$ &amp; <!--"
HOSTILE_TASK = """
from tests.support.toys import Ranked

class Hostile(Ranked):
    def __init__(self, text, api_key, fails_at=0):
        super().__init__()
        self.text, self.api_key, self.left = text, api_key, fails_at

    def metrics(self, outputs):
        return {self.text: 1.0}

    def loss(self, model, batch):
        self.left -= model.training
        if self.left == 0:
            raise RuntimeError(f"{self.text} {self.api_key} at https://me:open-sesame@example.invalid")
        return super().loss(model, batch)
"""


def scripted(output, script, **sections):
    """A run of batches of one example, whose validation losses are the script."""
    defaults = {"evaluation": {"every": "1 step"}, "optimizer": {"lr": 1.0}}
    config = toy("Scripted", output, {"script": script}, **(defaults | sections))
    return orchestrator.run(config, {"training.duration": f"{len(script)} steps"}, in_process=True).output


def test_a_runs_best_step_stop_and_restart_stand_at_their_steps(show, tmp_path):
    stopping = {"every": "1 step", "early_stopping": {"patience": 3}}
    run = scripted(tmp_path / "run", [9, 7, 3.25, 4, 5, 6, 1, 1], evaluation=stopping)
    RunFolder(run).write_restarts([Restart(2, "worker lost", "Rank 1 died.", 3, 1)])
    page = show(run)
    assert page.texts(".outcome") == [f"stopped early at step 6: {RunFolder(run).read_result().reason}."]
    assert page.texts(".tile dd")[:2] == ["3.25at step 3", "6of 8"]
    assert page.texts(".chart h3")[:5] == ["Loss", "val_accuracy", "val_own", "Learning rate", "Global batch"]
    for kind, step in (("restart", "2"), ("best", "3"), ("stop", "6")):
        assert middle(page.one(f"{chart('Loss')} .{kind}")) == pytest.approx(ticks(page, "Loss")[step], abs=1)
    step, cause, detail = page.rows("#events")[1]
    assert (step, cause) == ("2", "restart: worker lost") and re.match(r"Rank 1 died\..* 3 workers", detail)
    tip = page.point_at(page.one(f"{chart('Loss')} .best"))
    assert tip[0].startswith("step 3 · 3 examples · ")
    assert tip[1:] == ["training -3", "validation 3.25", "best val_loss at step 3"]
    assert ["evaluation.early_stopping.patience", "3"] in page.rows("#settings")


def test_a_resume_is_marked_and_the_versions_are_shown(show, tmp_path):
    config = toy("Signalled", tmp_path / "run", {"signals": [2]}, training={"duration": "5 steps"})
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(config, in_process=True)
    stopped_at = RunFolder(tmp_path / "run").read_result().steps
    orchestrator.run(config, in_process=True)
    page = show(tmp_path / "run")
    assert [row[:2] for row in page.rows("#events")[1:]] == [[str(stopped_at), "restart: resumed"], ["5", "completed"]]
    assert dict(page.rows("#environment"))["torch"] == version("torch")


def test_the_axis_the_scale_and_the_zoom_move_the_points(show, tmp_path):
    clock = {1: 10, 2: 20, 3: 100}
    rows = [{"step": n, "examples": 100 * n * n, "seconds": clock[n], "train_loss": 10 ** (3 - n)} for n in clock]
    page = show(with_rows(tmp_path / "run", rows))

    def share_of_the_way(coordinate):
        numbers = re.findall(r"[\d.]+", page.one(f"{chart('Loss')} .line").get_attribute("d"))
        first, second, third = map(float, numbers[coordinate::2])
        return pytest.approx((second - first) / (third - first), abs=0.002)

    assert (share_of_the_way(0), share_of_the_way(1)) == (1 / 2, 90 / 99)
    page.one(".log").click()
    assert share_of_the_way(1) == 1 / 2
    for axis, share in (("examples", 3 / 8), ("seconds", 1 / 9)):
        page.one(f"[data-axis={axis}]").click()
        assert share_of_the_way(0) == share
    whole = ticks(page, "Global batch")
    assert {"0 s", "1 min"} <= whole.keys()
    ActionChains(page, duration=0).drag_and_drop_by_offset(page.one(chart("Loss")), 100, 0).perform()
    assert "0 s" not in ticks(page, "Global batch")
    page.one("#unzoom").click()
    assert ticks(page, "Global batch") == whole
    page.one(chart("Throughput")).send_keys(Keys.ARROW_RIGHT)
    assert page.texts("#tip b") == ["30"]  # 300 examples in 10 seconds


def test_several_runs_are_overlaid_with_only_the_settings_that_differ(show, tmp_path):
    runs = [scripted(tmp_path / f"{seed}/run", [3, 1, 2], training={"seed": seed}) for seed in (11, 22)]
    page = show(*runs, runs[0])
    assert [row[:5] for row in page.rows("#summary")] == [
        ["Run", "Best val_loss", "At step", "Status", "training.seed"],
        ["11/run", "1", "2", "completed", "11"],
        ["22/run", "1", "2", "completed", "22"],
    ]
    assert "optimizer.lr" not in page.page_source
    lines = page.all(f"{chart('Validation loss')} .line")
    assert len({line.value_of_css_property("stroke") for line in lines}) == 2
    page.one('[data-run="0"]').click()
    assert page.point_at(page.one(f"{chart('Validation loss')} .best"))[1:] == [
        "22/run 1",
        "22/run: best val_loss at step 2",
    ]


def test_the_time_is_broken_down_in_proportion(show, tmp_path):
    folder = RunFolder(with_rows(tmp_path / "run", []))
    usage = Usage({"data": 30.0, "compute": 90.0, "saving": 0.0}, 1234.0, 2**30, bottleneck="Loading holds it up.")
    folder.write_usage(usage)
    page = show(folder.path.local)
    assert page.texts("#usage .key")[:3] == ["data 25% 30 s", "compute 75% 1 min 30 s", "saving 0% 0 s"]
    data, compute = (part.rect["width"] for part in page.all(".bar span"))
    assert (compute / data, page.texts("#usage .warning")) == (pytest.approx(3, abs=0.02), ["Loading holds it up."])
    folder.write_usage(replace(usage, seconds={"data": 0.0}))
    assert show(folder.path.local).texts("#usage .key")[0] == "data 0% 0 s"


def test_a_run_without_a_result_is_running_while_it_holds_its_folder(show, tmp_path):
    run = with_rows(tmp_path / "run", [])
    page = show(run)
    assert (page.texts(".badge"), len(page.all(".empty"))) == (["unfinished"], 1)
    rows = [{"step": step, "examples": 4 * step, "val_loss": loss} for step, loss in ((1, None), (2, 0.5), (3, 0.7))]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '\0\n{"step": 4, "exa')
    with lock_folder(StoragePath.of(run), print):
        page = show(run)
    assert (page.texts(".badge"), page.texts(".tile dd")[:2]) == (["running"], ["0.5at step 2", "3of 16"])
    [warning] = page.texts("#summary .warning")
    assert re.search(r"metrics\.jsonl .*: 4\.$", warning)
    assert not page.all(".plot .stop")


def test_a_long_runs_spike_and_gap_can_be_pointed_at(show, tmp_path):
    def row(step):
        loss = {12_345: 50.0, 76_543: None}.get(step, 2 + math.sin(step))
        return {"step": step, "examples": 4 * step, "seconds": step / 10, "lr": 0.1, "train_loss": loss}

    page = show(with_rows(tmp_path / "run", map(row, range(1, 100_001))))
    assert (tmp_path / "page.html").stat().st_size < 400_000
    gap = page.point_at(page.one(f"{chart('Loss')} .gap"))
    assert gap == ["step 76,543 · 306,172 examples · 2 h 7 min 34 s", "training not finite"]
    raw = page.one(f"{chart('Loss')} .raw")
    assert raw.get_attribute("d").count("M") == 2
    across = (12_345 / 100_000 - 0.5) * raw.rect["width"]
    ActionChains(page, duration=0).move_to_element_with_offset(raw, across, 5 - raw.rect["height"] / 2).perform()
    assert (page.texts("#tip div")[0][:11], page.texts("#tip b")) == ("step 12,345", ["50"])


@pytest.mark.parametrize("values", [[0], [None], [1e-300, 1e308, -1e308]])
def test_odd_values_are_drawn_on_either_scale(show, tmp_path, values):
    rows = [{"step": n, "examples": n, "lr": value, "train_loss": value} for n, value in enumerate(values, 1)]
    page = show(with_rows(tmp_path / "run", rows))
    for button in page.all(".log:enabled"):
        button.click()
    assert page.point_at(page.one(chart("Loss")))[1].startswith("training")
    assert not re.search("NaN|Infinity|undefined", page.one("#curves").get_attribute("innerHTML"))


def test_groups_and_phases_share_a_chart_and_only_a_few_get_a_legend(show, tmp_path):
    def row(step):
        rates = {"lr": 1.0} | {f"lr_layer{n}": n / 50 for n in range(1, 51)}
        norms = {"grad_norm": 5, "grad_norm_critic": 3, "grad_norm_a": 4, "grad_norm_b": 4}
        return {"step": step, "examples": step, "train_own": 1, "train_loss": 3, "train_loss_kl": 2} | rates | norms

    evaluations = [{"step": 1, "examples": 1, "val_loss": 0.5}, {"step": 2, "examples": 2, "val_far_loss": 0.75}]
    page = show(run := with_rows(tmp_path / "run", [*map(row, range(1, 21)), *evaluations]))
    own, usual = ["val_far_loss", "train_loss_kl", "train_own"], ["Learning rate", "Global batch", "Gradient norm"]
    assert page.texts(".chart h3") == ["Loss", *own, *usual]
    assert page.texts(".chart .key") == ["training", "validation", "grad_norm", "critic", "a, b"]
    assert page.point_at(page.one(chart("Gradient norm")))[1:] == ["grad_norm 5", "critic 3", "a, b 4"]
    rates = page.all(f"{chart('Learning rate')} .faint")
    assert (len(rates), page.point_at(rates[19])[1:]) == (50, ["layer20 0.4", "run 1"])
    assert page.rows("#evaluations") == [
        ["", "Best val_loss", "Latest"],
        ["step", "1", "2"],
        ["loss", "0.5", "–"],
        ["far_loss", "–", "0.75"],
    ]
    assert "kept" not in page.one("main").text

    last = scripted(tmp_path / "last", [1, 2], evaluation={"every": "1 step", "keep": "last"})
    assert show(last).texts(".tile dd")[0] == "1at step 1; the last weights are kept"
    assert show(run, last).texts("#evaluations > .note") == [
        "The last weights are kept and tested, not the best, in last."
    ]


def test_images_and_text_show_the_newest_step_and_evenly_spaced_earlier_ones(show, tmp_path):
    writer = MediaWriter(RunFolder(run := with_rows(tmp_path / "run", [])), 0)
    for step in range(1, 16):
        writer.write(step, [as_media("val_samples", np.full((2, 3), step, np.uint8))])
    text, key = f"\n{HOSTILE}\n  ".ljust(4990, "x") + " ", "hf_" + "a" * 30
    writer.write(3, [as_media(HOSTILE, f"{text}{key} and so on"), as_media("val_torn", np.ones((2, 2)))])
    next(run.glob("orchestrator-media/val_torn*/*.png")).write_bytes(b"\x89PNG")
    page = show(run, width=360)

    def shown():
        (image,) = [one for one in page.all(".frame img") if one.is_displayed()]
        assert image.get_property("naturalWidth") == 3
        content = b64decode(image.get_attribute("src").partition(",")[2])
        return page.texts("output")[1], Image.open(io.BytesIO(content)).getpixel((0, 0))

    assert page.texts(".media h3") == [HOSTILE, "val_samples", "val_torn"]
    assert page.one(".frame pre").get_property("textContent") == f"{text}(hidden) "
    assert page.texts(".media .note") == [
        "The first 5,000 of 5,009 characters.",
        "8 of 15 steps",
        "Its file is damaged.",
    ]
    assert [one.get_attribute("alt") for one in page.all("img")] == [
        f"val_samples at step {n}" for n in range(1, 16, 2)
    ]
    assert shown() == ("step 15", 15)
    page.one(".media input").send_keys(Keys.ARROW_LEFT)
    assert shown() == ("step 13", 13)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360


def test_many_large_images_share_the_pages_size(show, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "_IMAGE_BYTES_ON_A_PAGE", 60_000)
    monkeypatch.setattr(gallery, "_MAX_CARDS", 3)
    noise = np.random.default_rng(0).random((3, 200, 400))
    runs = [with_rows(tmp_path / name, []) for name in ("a", "b")]
    for run in runs:
        MediaWriter(RunFolder(run), 0).write(1, [as_media("one", noise), as_media("two", noise)])
    page = show(*runs)
    assert page.texts(".media h3, .media .key") == ["one", "a", "one", "b", "two", "a"]
    assert page.texts("#media > .note")[0].startswith("1 more")
    assert 20_000 < sum(len(image.get_attribute("src")) * 3 / 4 for image in page.all("img")) < 60_100
    assert all(100 < image.get_property("naturalWidth") < 400 for image in page.all("img"))


def test_users_text_stays_text_and_secrets_stay_out(show, tmp_path):
    (tmp_path / "hostile.py").write_text(HOSTILE_TASK)
    name, secret = "<img src=x onerror=alert(1)>", "correct-horse"
    config = toy("Points", tmp_path / name, evaluation={"every": "1 step"})
    config["task"] = {"name": f"{tmp_path}/hostile.py:Hostile", "options": {"text": HOSTILE, "api_key": secret}}
    with pytest.raises(TrainingError, match=secret):
        orchestrator.run(config, {"task.options.fails_at": 4}, in_process=True)
    space = {"task.options.text": {"grid": [HOSTILE]}, "task.options.api_key": {"grid": [secret, "battery-staple"]}}
    orchestrator.tune(config | {"output": str(tmp_path / "search"), "tune": {"space": space}}, in_process=True)

    for folders in ([tmp_path / name], [tmp_path / name, tmp_path / "search", STORED / "own"]):
        page = show(*folders)
        assert not re.search("correct-horse|battery-staple|open-sesame", (tmp_path / "page.html").read_text())
        assert (page.all("img"), len(page.all("script")), page.title.endswith(" · orchestrator")) == ([], 2, True)
        assert f"val_{HOSTILE}" in page.texts(".chart h3")
        assert f"{HOSTILE} (hidden) at https://(hidden)@example.invalid" in page.texts(".error")[0]
        assert {HOSTILE, "(hidden)"} <= set(page.texts("td"))
    assert HOSTILE in page.point_at(page.one(f"{chart('Trials')} .dot"))[1]
    assert page.point_at(page.one(f"{chart('Validation loss')} .best"))[1].startswith(name)
    assert page.all("img") == []


def test_a_search_for_a_batch_size_shows_its_answer_and_plots(show, tmp_path):
    project = shutil.copytree(STORED, tmp_path / "project")
    found = orchestrator.tune(project / "sizes.yaml", ["tune.budget=6 trials"], in_process=True)
    page = show(project / "sizes")
    size, lr = found.recommended["global_batch_size"], found.recommended["lr"]
    assert page.rows(".answer")[1][:3] == ["2", "0.2", "67"]
    assert page.texts(".tile dd")[:2] == [f"{size}recommended", f"{lr:.4g}recommended"]
    advice = page.texts(".answer li")
    assert advice == found.conclusions
    assert page.texts(".command") == [f"python -m orchestrator run {project}/sizes/best.yaml"]
    reached, untried = (dict(zip(page.rows(".answer")[0], row, strict=True)) for row in page.rows(".answer")[1:])
    assert (reached["Cost"], untried["Cost"], untried["Time"]) == ("1.00×", "–", "–")
    seconds = float(reached["Time"].replace(" ms", "e-3").removesuffix(" s"))
    assert seconds == pytest.approx(67 * found.batch_sizes[0].seconds_per_step, rel=0.01)
    assert [row[2:4] for row in page.rows(".trials") if "recommended" in row[-1]] == [[str(size), str(lr)]]
    assert len(page.all(".plot .bold")) == 1 and "twice" in page.texts(".trials > .note")[0]
    assert any(re.search(rf"batch {size} .*rate {lr:g}", line) for line in advice)
    assert not any(str(project) in line or "ms/step" in line for line in advice)
    drawn = list((project / "sizes/search").glob("*.png"))
    assert [image.get_property("naturalWidth") > 0 for image in page.all("img")] == [True] * len(drawn) != []
    assert len(page.all(f"{chart('Trials')} .line")) == 6
    (project / "sizes/tune.json").unlink()
    page = show(project / "sizes")
    assert (page.texts(".outcome .badge"), page.all(".answer"), len(page.rows(".trials"))) == (["unfinished"], [], 7)


def test_a_released_search_shows_its_advice_and_an_open_interval_in_words(show, tmp_path):
    stored = shutil.copytree(STORED / "sizes", tmp_path / "sizes") / "tune.json"
    result = json.loads(stored.read_text())
    stored.write_text(json.dumps(result | {"critical_batch_size": 90.0, "critical_batch_size_interval": [44.2, None]}))
    page = show(stored.parent, **PHONE)
    assert page.texts(".answer li") == result["summary"][6:-2]  # between its table and its paths
    assert page.texts(".tile dd")[2].startswith("above 44") and "?" not in page.one(".tiles").text
    assert page.execute_script("return document.documentElement.scrollWidth") == 390


def test_a_search_for_the_best_model_shows_its_answer_first_and_each_candidates_spread(show, tmp_path):
    tune = {"repeat": {"training.seed": [1, 2]}, "budget": "6 trials"}
    found = orchestrator.tune(toy("Points", tmp_path / "search", tune=tune), in_process=True)
    page = show(tmp_path / "search")
    assert f"learning rate {found.recommended['lr']:g}" in page.texts(".answer li")[0]
    shown = [[float(cell) for cell in row[:4]] for row in page.rows(".answer")[1:]]
    expected = [[one.mean, *one.settings.values(), one.spread] for one in found.candidates]
    assert len(shown) == 3 and np.allclose(shown, expected, rtol=0.05)
    assert len(page.all(".answer .chosen")) == 1
    marked = [[float(cell) for cell in row[2:5]] for row in page.rows(".trials") if "recommended" in row[-1]]
    assert marked == [[*found.recommended.values(), seed] for seed in (1, 2)]
    assert [image.get_property("naturalWidth") > 0 for image in page.all("img")] == [True]


def test_a_search_over_a_space_ranks_its_trials_and_shows_the_best_ones_run(show):
    page = show(STORED / "space")
    assert page.rows(".trials")[1:] == [
        ["1", "0.1304", "0.07385", "12", "completed best"],
        ["2", "0.1479", "0.06309", "6", "pruned"],
        ["4", "0.3179", "0.03749", "6", "pruned"],
        ["3", "0.4063", "0.1878", "6", "pruned"],
    ]
    dots = sorted(page.all(f"{chart('optimizer.lr')} .dot"), key=middle)
    assert page.point_at(dots[-1])[1] == "trial 3: lr 0.1878 0.40628"
    assert page.texts("h2") == ["Run space/best"]


def test_a_trial_that_diverged_does_not_flatten_the_others(show, tmp_path):
    folder = SearchFolder(shutil.copytree(STORED / "space", tmp_path / "space"))
    state = folder.read_state()
    state.trials[2].ending.curve[-1] = (6, 1e6)
    folder.write_state(state)
    page = show(tmp_path / "space")
    assert max(map(float, page.texts(f"{chart('Trials')} .grid + text"))) < 2
    assert "off the scale" in page.texts(".chart .note")[0]


def test_older_runs_have_no_time_axis_and_fit_a_narrow_dark_screen(show):
    names = ["own", "tabular", "images", "language-model", "huggingface", "sizes"]
    page = show(*(STORED / name for name in names), width=360, scheme="dark")
    assert not page.one("[data-axis=seconds]").is_enabled()
    assert len(page.all(f"{chart('Training loss')} .line")) == 5
    assert {row[0]: row[2:] for row in page.rows("#summary details")}["task.name"] == names[1:5]
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    assert page.one("body").value_of_css_property("background-color") == "rgba(15, 18, 23, 1)"


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["laptop", "phone"])
def test_a_failed_run_gives_one_step_and_its_advice_before_the_examples(show, tmp_path, screen):
    rows, training = [[1, 1]] * 5 + [["nan", 1]], {"global_batch_size": 1, "shuffle": False, "log_every": "10 steps"}
    with pytest.raises(TrainingError):
        orchestrator.run(toy("Given", tmp_path / "run", {"train": rows}, training=training), in_process=True)
    page = show(tmp_path / "run", **screen)
    assert page.texts(".outcome") == ["failed after step 5"]
    assert re.search(r"at step 6,.* optimizer\.lr.* examples .*5$", page.texts(".error")[0])
    assert "training.log_every" in page.texts(".empty")[0] and "yet" not in page.texts(".empty")[0]


def test_a_metric_has_one_chart_for_training_and_all_validation_sets(show, tmp_path):
    trained = {"train_loss": 1, "train_loss_kl": 2, "train_chosen_reward": 3, "train_rejected_reward": -3}
    evaluated = {"val_loss": 1, "val_loss_kl": 4, "val_chosen_reward": 5, "val_rejected_reward": -5}
    sets = {"val_web_loss": 6, "val_web_f1": 0.25, "val_web_new_loss": 7, "val_web_new_f1": 0.5}
    rows = [{"step": 1, "examples": 1} | row for row in (trained | {"train_f1": 0.75}, evaluated | sets)]
    page = show(with_rows(tmp_path / "run", rows))
    expected = {
        "Validation losses": ["val_web_loss 6", "val_web_new_loss 7"],
        "loss_kl": ["train_loss_kl 2", "val_loss_kl 4"],
        "Rewards": [
            "train_chosen_reward 3",
            "train_rejected_reward -3",
            "val_chosen_reward 5",
            "val_rejected_reward -5",
        ],
        "f1": ["train_f1 0.75", "val_web_f1 0.25", "val_web_new_f1 0.5"],
    }
    assert page.texts(".chart h3") == ["Loss", *expected, "Global batch"]
    assert {title: page.point_at(page.one(chart(title)))[1:] for title in expected} == expected
    colours = dict(
        zip(page.texts(".key"), (one.get_attribute("data-colour") for one in page.all(".key .swatch")), strict=True)
    )
    assert colours["val_web_loss"] == colours["val_web_f1"] != colours["validation"]


def test_the_baseline_stands_beside_the_model_with_the_advice_to_train_longer(show, tmp_path):
    folder = RunFolder(scripted(tmp_path / "run", [4, 2]))
    baseline, longer = Baseline("training mean", {"val_own": 9.5}), TrainLonger("val_loss", "4 steps", "--extend")
    folder.write_result(replace(folder.read_result(), baseline=baseline, train_longer=longer))
    page = show(folder.path.local, **PHONE)
    assert page.texts(".tile")[:2] == [
        "Best val_loss2at step 2",
        "Baseline9.5val_own of the training mean; the model has 2",
    ]
    assert page.rows("#evaluations")[-1] == ["own", "2", "2", "9.5"]
    assert re.search(r'val_loss .*"training.duration=4 steps" --extend', page.texts("#summary .warning")[0])
    page = show(folder.path.local, with_rows(tmp_path / "empty", []))
    assert page.rows("#evaluations")[-1][:2] == ["run", "Baseline (training mean)"]
    assert page.texts("#summary .chosen th") == ["run"]
