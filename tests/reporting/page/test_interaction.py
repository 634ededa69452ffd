"""The page under a mouse, the keyboard and a finger, on a laptop's screen and on a phone's."""

import pytest
from selenium.webdriver import ActionChains, Keys

from orchestrator.store.records import Usage
from orchestrator.store.run_folder import RunFolder
from tests.reporting.page.pages import STORED, chart, ticks, with_rows
from tests.support.browser import PHONE

both_screens = pytest.mark.parametrize("screen", [{}, PHONE], ids=["laptop", "phone"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """1,000 steps with a peak at step 3 and a loss of 0 at step 900. Its accuracy rises evenly from 0.5 to 0.9."""
    losses = {step: 1000 / step for step in range(1, 1001)} | {3: 5000, 900: 0}
    rows = [{"step": n, "examples": n, "lr": 0.1, "grad_norm": 2, "train_loss": loss} for n, loss in losses.items()]
    rows += [{"step": n, "examples": n, "val_loss": 7, "val_accuracy": one} for n, one in ((200, 0.5), (1000, 0.9))]
    return with_rows(tmp_path_factory.mktemp("one") / "run", rows)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Twelve with long names, of which the fifth has the lowest loss."""
    root, found = tmp_path_factory.mktemp("many"), []
    for number in range(12):
        rows = [{"step": 1, "examples": 1, "train_loss": 1, "val_loss": 0.125 + abs(number - 4)}]
        found.append(with_rows(root / f"resnet50_augmented_cosine_schedule_with_warmup_seed_{number:02}", rows))
        RunFolder(found[-1]).write_usage(Usage({"compute": 1.0}, 10.0, 2**20))
    return found


def focus(page, title):
    page.execute_script("arguments[0].focus()", page.one(chart(title)))


def drag(page, title, start, end, touch):
    """From one step of the 1,000 to another."""
    page.box(page.one(chart(title)), scrolls=True)
    axis = page.box(page.one(f"{chart(title)} .base"))
    places = [(round(axis.left + axis.width * step / 1000), round(axis.top - 40)) for step in (start, end)]
    if touch:
        return page.touch(*places)
    actions = ActionChains(page, duration=0)
    actions.w3c_actions.pointer_action.move_to_location(*places[0]).pointer_down()
    actions.w3c_actions.pointer_action.move_to_location(*places[1]).pointer_up()
    actions.perform()
    return page.tip()


def values_on_the_axis(page, title):
    return [float(text) for text in page.texts(f"{chart(title)} .grid + text")]


def steps_on_the_axis(page, title):
    return [float(text.replace("k", "e3")) for text in page.texts(f"{chart(title)} .tick")]


@both_screens
def test_a_zoom_between_two_evaluations_keeps_their_line_on_a_true_axis(show, run, screen):
    page = show(run, **screen)
    [hint] = [one.text for one in page.all(".help > span:not(.marks)") if one.is_displayed()]
    assert ("Slide" if screen else "Drag") in hint
    assert drag(page, "Loss", 400, 600, bool(screen)) == []
    assert all(390 < step < 610 for step in steps_on_the_axis(page, "val_accuracy"))
    values = values_on_the_axis(page, "val_accuracy")
    assert len(values) > 2 and all(0.58 < value < 0.72 for value in values)  # the line goes from 0.6 to 0.7
    button = page.box(page.one("#unzoom"))
    assert 0 < button.top < button.bottom < screen.get("height", 800)
    page.one("#unzoom").click()
    drag(page, "Loss", 20, 150, bool(screen))
    assert values_on_the_axis(page, "val_accuracy") == []
    assert "No values in this range" in page.texts(f"{chart('val_accuracy')} text")


def test_the_keys_go_from_point_to_point_and_zoom(show, run):
    page = show(run)
    focus(page, "Loss")
    assert [page.press(Keys.ARROW_RIGHT)[0].split(" · ")[0] for _ in range(3)] == ["step 1", "step 2", "step 3"]
    assert page.texts("#tip b")[0] == "5,000"
    assert page.press(Keys.PAGE_DOWN, Keys.ARROW_LEFT)[0].startswith("step 102 ")
    assert page.press(Keys.END, "+", "+", "+", "-")[0].startswith("step 1,000 ")
    assert 750 <= min(steps_on_the_axis(page, "val_accuracy")) <= 800
    assert page.press(Keys.HOME)[0].startswith("step 1 ")
    assert 200 <= max(steps_on_the_axis(page, "val_accuracy")) <= 250
    assert page.press(Keys.ESCAPE) == []
    assert {"0", "1k"} <= ticks(page, "val_accuracy").keys()


def test_the_keys_reach_every_trial(show):
    page = show(STORED / "space")
    focus(page, "optimizer.lr")
    by_rate = ["trial 4", "trial 2", "trial 1 (best)", "trial 3"]
    assert [page.press(Keys.ARROW_RIGHT)[1].partition(":")[0] for _ in by_rate] == by_rate
    focus(page, "Trials")
    page.press(Keys.HOME)
    assert {page.press(Keys.ARROW_DOWN)[1].partition(":")[0] for _ in by_rate} == set(by_rate)


def test_a_tap_shows_values_and_a_slide_leaves_none(show, run):
    page = show(run, **PHONE)
    for title, value in (("Loss", "validation 7"), ("val_accuracy", "run 0.9")):
        plot = page.box(page.one(chart(title)), scrolls=True)
        assert value in page.touch((plot.right - 15, plot.top + 100))
    assert page.touch((5, plot.top + 100)) == []
    page.execute_script("scrollTo(0, 0)")  # from where the page cannot scroll on
    plot = page.box(page.one(chart("Loss")))
    assert page.touch(*((200, plot.top + down) for down in (10, 40, 70))) == []
    assert not page.one("#unzoom").is_displayed()


def test_one_loss_of_0_leaves_the_log_scale_on_and_is_noted(show, run):
    page = show(run)
    assert page.one(".log").get_attribute("aria-pressed") == "true"
    assert page.texts(".left-out") == ["values ≤ 0 are left out"]


def test_what_shift_tab_reaches_is_not_under_the_bar(show, run):
    page = show(run)
    page.execute_script("document.querySelectorAll('details').forEach(one => one.open = true)")
    focus(page, "Loss")
    page.execute_script("scrollBy(0, arguments[0] - 10)", page.box(page.one(".log")).top)
    assert page.box(page.one(".log")).bottom < page.box(page.one("nav")).bottom
    ActionChains(page).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(Keys.SHIFT).perform()
    assert page.switch_to.active_element == page.one(".log")
    assert page.box(page.one(".log")).top >= page.box(page.one("nav")).bottom


@both_screens
def test_many_runs_show_their_winner_and_a_hidden_one_is_gone(show, runs, screen):
    page, width = show(*runs, **screen), screen.get("width", 1280)
    assert [row[:2] for row in page.rows("#summary") if "best 0" in row[1]] == [[runs[4].name, "best 0.125"]]
    assert page.box(page.one("#summary .chosen b")).right < width - 20
    assert page.texts(".marks span")[0] == "◆ best val_loss" and page.rows("#evaluations")[1][1] == "Best val_loss"
    legend, last = page.box(page.one(".shown")), page.box(page.all(".shown label")[-1])
    assert last.bottom <= legend.bottom and last.right <= width
    assert page.one("nav").value_of_css_property("position") == "static"  # it would cover the charts
    tip = page.point_at(page.all(f"{chart('Validation loss')} .best")[4])
    assert f"{runs[4].name} 0.125" in tip and "and 4 more" in tip and page.box(page.one("#tip")).height < 300

    def mentions():
        return page.execute_script("return document.querySelector('main').innerText").count(runs[2].name)

    assert mentions() == 6  # its checkbox, its bar, and its rows in three tables
    page.one('[data-run="2"]').click()
    assert mentions() == 1
    page.one("[data-check=none]").click()
    assert page.all(".line") == []
    page.one("[data-check=all]").click()
    assert mentions() == 6


def test_a_wide_table_says_that_it_scrolls_and_keeps_its_names(show, runs):
    page = show(*runs[:3])
    assert not page.one("#summary .table > .note").is_displayed()
    page = show(*runs[:3], **PHONE)
    assert page.execute_script("return document.documentElement.scrollWidth") == 390
    assert page.one("#summary .table > .note").is_displayed()
    name, last = page.one("#summary tbody th"), page.one("#summary tbody td:last-child")
    before = page.box(name)
    assert page.box(last).left > 390
    page.execute_script("arguments[0].scrollLeft = 1000", page.one("#summary .scrolls"))
    assert page.box(name).left == pytest.approx(before.left, abs=1)
    assert before.right <= page.box(last).left < page.box(last).right <= 390
