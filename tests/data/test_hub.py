"""Data sets by their names on the Hub."""

import shutil

import pytest
from huggingface_hub import constants

import orchestrator
from orchestrator.commands.prepare import prepare
from orchestrator.config.loading import load_config
from orchestrator.data import selection
from orchestrator.data.files import find_files
from orchestrator.errors import InputError
from orchestrator.planning.devices import Devices
from orchestrator.search.configs import TrialConfigs
from tests.support.hub import REPO, serving
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.language_model.corpora import config_for, prose, saved

ADDRESS = f"hf://datasets/{REPO}"
CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: en/train-*}, {split: validation, path: en/dev-*}]}
- {config_name: fr, data_files: [{split: train, path: fr/train-*}]}
---
"""
FILES = {
    "README.md": CARD,
    "en/train-0.txt": prose(60, 0),
    "en/train-1.txt": prose(60, 1),
    "en/dev-0.txt": prose(20, 2),
    "fr/train-0.txt": prose(60, 3),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hub", monkeypatch) as served:
        served.first = served.push(FILES)
        yield served


def config(output, address=ADDRESS, steps=4, **data):
    data = {"train": address, "validation": address, "subset": "en"} | data
    return config_for("", output, {"tokenizer": "byte"}, data=data, training={"duration": f"{steps} steps"})


def said(plan):
    return " ".join(str(plan).split())


def test_a_run_downloads_only_its_files_and_keeps_its_commit_when_the_branch_moves(hub, tmp_path):
    orchestrator.run(config(tmp_path / "run", steps=2), in_process=True)
    assert {name for name in hub.downloaded if "/" in name} == {"en/train-0.txt", "en/train-1.txt", "en/dev-0.txt"}
    second = hub.push(FILES | {"en/train-1.txt": prose(60, 9)})
    assert second[:8] in said(orchestrator.plan(config(tmp_path / "new")))

    shutil.rmtree(tmp_path / "hub")  # as on another node
    orchestrator.run(config(tmp_path / "run"), in_process=True, extend=True)
    for name, text in FILES.items():
        saved(tmp_path / "copy" / name, text)
    local = config(tmp_path / "local", f"{tmp_path}/copy/en/train-*", validation=None, subset=None)
    orchestrator.run(local, in_process=True)
    assert largest_difference(weights(tmp_path / "run"), weights(tmp_path / "local")) == 0


def test_the_trials_of_a_search_share_one_commit(hub, tmp_path):
    trials = TrialConfigs(load_config(config(tmp_path / "run"))[0], {}, Devices(1, "cpu"), {}, None)
    hub.push(FILES | {"en/train-1.txt": prose(600, 9)})
    other = trials.info(trials.of({"task.options.dropout": 0.1}, str(tmp_path / "trial")))
    assert other is not trials.first_info and other.sizes == trials.first_info.sizes


def test_after_prepare_a_run_needs_no_network(hub, tmp_path, monkeypatch):
    prepared = prepare(load_config(config(tmp_path / "run"))[0])
    assert prepared.downloads == {REPO: str(tmp_path / "hub/datasets--owner--name")}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert orchestrator.run(config(tmp_path / "run"), in_process=True).status == "completed"
    with pytest.raises(InputError, match=r"owner/name is not all in .* HF_HUB_OFFLINE is set"):
        orchestrator.plan(config(tmp_path / "other", subset="fr", validation=None))


def test_a_cache_without_the_list_of_files_is_read_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"at main, and HF_HUB_OFFLINE is set"):
        orchestrator.plan(config(tmp_path / "run"))
    saved(tmp_path / "datasets--owner--name/refs/main", "a" * 40)
    for name, text in FILES.items():
        saved(tmp_path / "datasets--owner--name/snapshots" / ("a" * 40) / name, text)
    assert "data.train takes the 2 files in its cache" in said(orchestrator.plan(config(tmp_path / "run")))


@pytest.mark.parametrize(
    ("rest", "names"),
    [
        ("/en/dev-0.txt", ["en/dev-0.txt"]),
        ("@main/fr", ["fr/train-0.txt"]),
        ("/*/train-0.*", ["en/train-0.txt", "fr/train-0.txt"]),
        ("/f*", ["fr/train-0.txt"]),
        ("@refs/convert/parquet/**", ["other.txt"]),
    ],
)
def test_a_path_is_a_file_folder_or_glob_at_any_revision(hub, rest, names):
    commit = hub.push({"other.txt": "a", "README.md": ""}, "refs/convert/parquet")
    commit = commit if "refs" in rest else hub.first
    assert [file.path.partition(f"{commit}/")[2] for file in find_files(ADDRESS + rest, [".txt"])[0]] == names


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/owner/nome", "owner/nome is not on the Hub"),
        (f"{ADDRESS}@v2", "has no revision v2"),
        (f"{ADDRESS}/en/dev-1.txt", "no file at .* Did you mean en/dev-0.txt"),
        ("hf://owner/name", "hf://datasets/OWNER/NAME"),
        (ADDRESS, "has the subsets en, fr"),
    ],
)
def test_a_wrong_address_is_refused(hub, tmp_path, address, message):
    with pytest.raises(InputError, match=f"data.train: .*{message}"):
        orchestrator.plan(config(tmp_path / "run", address, subset=None))


def test_a_gated_data_set_is_refused_with_the_way_in(hub, tmp_path):
    hub.is_gated = True
    with pytest.raises(InputError, match=r"owner/name is gated.*HF_TOKEN"):
        orchestrator.plan(config(tmp_path / "run"))


def test_a_plan_leaves_a_large_download_to_prepare(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_BYTES_FOR_A_PLAN", 100)
    with pytest.raises(InputError, match="orchestrator prepare"):
        orchestrator.plan(config(tmp_path / "run"))
    assert not any("/" in name for name in hub.downloaded)
    prepare(load_config(config(tmp_path / "run"))[0])
    orchestrator.plan(config(tmp_path / "run"))
