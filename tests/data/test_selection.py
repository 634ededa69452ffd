"""Folders with subsets and splits, of which each setting takes its own."""

import json

import pytest
from click.testing import CliRunner

import orchestrator
from orchestrator.cli import main
from orchestrator.config.data import DataConfig
from orchestrator.data.files import find_files
from orchestrator.data.selection import Selection, select
from orchestrator.data.splits import locations_of
from orchestrator.errors import InputError
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.language_model.corpora import config_for, prose, saved

EXTENSIONS = (".csv", ".jsonl", ".parquet", ".txt")
CHATS = [f"data/{split}-00000-of-00001-a09b74.parquet" for split in ("test_sft", "train_gen", "train_sft")]
LANGUAGES = [f"{language}/{split}.csv" for language in ("en", "fr") for split in ("test", "train")]
CARD = """---
license: mit
configs:
- config_name: all
  data_files: "**/*.csv"
- config_name: clean
  default: true
  data_files:
  - {split: train, path: [a/*.csv, b.csv]}
  - {split: test, path: c.csv}
- {config_name: folder, data_dir: d}
---
# Title
"""
CARDS_FILES = ["a/1.csv", "a/deeper/2.csv", "b.csv", "c.csv", "d/test.csv", "d/train.csv"]


@pytest.fixture
def taken(tmp_path):
    """Lays out empty files, and gives those of each split."""

    def choose(names, card=None, splits_at=("train",), **settings):
        for name in names:
            saved(tmp_path / name, "")
        if card:
            saved(tmp_path / "README.md", card)
        data = DataConfig(**dict.fromkeys(splits_at, str(tmp_path)) | settings)
        choose.selection = select(data, EXTENSIONS)
        return {
            key: [file.path.removeprefix(f"{tmp_path}/") for file in find_files(location, EXTENSIONS)[0]]
            for key, location in locations_of(choose.selection.applied_to(data)).items()
        }

    return choose


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        tuple([f"data/{split}-0000{n}-of-00002.parquet" for n in (0, 1)] for split in ("train", "validation", "test")),
        (["train.jsonl"], ["dev.jsonl"], ["test.jsonl.gz"]),
        (["Train/a.csv", "Train/test.csv"], ["val/a.csv"], ["test/b.csv"]),
        (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
        (["web_train_01.txt", "web_train_02.txt"], ["web_val_00.txt"], ["web_test_00.txt"]),
        (["train-v2.0.json"], ["dev-v2.0.json"], ["test-v2.0.json"]),
        (["split=train/0.parquet"], ["split=valid/0.parquet"], ["split=test/0.parquet"]),
        (["train.csv"], ["validation_matched.csv"], ["test_matched.csv"]),
    ],
)
def test_each_setting_takes_its_own_split(taken, train, validation, test):
    found = taken([*train, *validation, *test, "LICENSE.txt"], splits_at=("train", "validation", "test"))
    assert found == {"train": train, "validation": validation, "test": test}


@pytest.mark.parametrize(
    ("names", "warns"),
    [
        (["blood_test.txt", "x_ray.txt"], False),
        (["contest.txt", "trains.txt"], False),
        (["en-00000-of-00001.parquet", "fr-00000-of-00001.parquet"], False),
        (["en/train.csv", "fr/train.csv"], False),
        (["env=dev/0.csv", "env=prod/0.csv", "env=test/0.csv"], False),
        (["test/a.txt", "test/b.txt"], False),
        (["a.csv", "test.csv"], True),
        (["test_pilots.txt", "train_stations.txt"], True),
        (["ant.txt", "bee.txt", "cow.txt", "test.txt", "train.txt"], True),
    ],
)
def test_a_folder_that_only_has_such_words_gives_all_its_files(taken, names, warns):
    assert taken(names) == {"train": names}
    assert bool(taken.selection.warnings) == warns


def test_a_glob_takes_every_split(taken, tmp_path):
    assert taken(LANGUAGES, train=f"{tmp_path}/**") == {"train": LANGUAGES}


def test_a_split_and_a_subset_can_be_named(taken):
    splits = {"train": "train_sft", "validation": "test_sft"}
    assert taken(CHATS, splits_at=splits, splits=splits) == {"train": [CHATS[2]], "validation": [CHATS[0]]}
    assert "train_sft, 1 file (it leaves out the other splits: test_sft, train_gen)" in taken.selection.description[0]
    assert taken(LANGUAGES, splits_at=("train", "test"), subset="fr") == {
        "train": ["fr/train.csv"],
        "test": ["fr/test.csv"],
    }


def test_the_sources_of_a_mixture_name_their_own(taken, tmp_path):
    sources = [{"path": str(tmp_path), "subset": "en", "split": "test"}, {"path": str(tmp_path), "subset": "fr"}]
    assert taken(LANGUAGES, train=sources) == {"train:en_test": ["en/test.csv"], "train:fr": ["fr/train.csv"]}


@pytest.mark.parametrize("subset", [None, "all", "folder"])
def test_a_readme_is_followed_as_the_datasets_library_follows_it(taken, tmp_path, subset):
    import datasets

    found = taken(CARDS_FILES, CARD, ["train"] if subset == "all" else ["train", "test"], subset=subset)
    theirs = datasets.load_dataset_builder(str(tmp_path), subset, cache_dir=tmp_path / ".cache").config.data_files
    assert found == {split: sorted(one.removeprefix(f"{tmp_path}/") for one in own) for split, own in theirs.items()}


def test_a_readme_with_nothing_held_out_leaves_a_local_folder_whole(taken):
    card = "---\nconfigs:\n- {config_name: default, data_files: a.csv}\n- {config_name: more, data_files: b.csv}\n---\n"
    assert taken(["a.csv", "b.csv"], card) == {"train": ["a.csv", "b.csv"]}
    assert "all the subsets" in taken.selection.warnings[0]
    assert taken([], subset="more") == {"train": ["b.csv"]}


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (CHATS, {}, "several splits for train.* data.splits.train"),
        (CHATS, {"splits": {"train": "train_stf"}}, "no split train_stf.* Did you mean train_sft"),
        (LANGUAGES, {}, "has the subsets en, fr.* data.subset"),
        (LANGUAGES, {"subset": "de"}, "no subset de. It has en, fr"),
        (["a.csv"], {"subset": "de"}, "no subset de"),
        (["train.csv", "test.csv"], {"splits_at": ["train", "validation"]}, "no validation split.* as in test"),
        (["train.csv", "test.csv", "more.csv"], {}, "more.csv belong"),
        (["train.csv", "train.parquet", "test.csv"], {}, "same rows twice"),
        (["train.csv", "old/train.csv", "old/test.csv"], {}, "has splits in ., old"),
        (["dev.csv", "test.csv"], {}, "no train split"),
    ],
)
def test_an_ambiguous_folder_is_refused(taken, names, settings, message):
    with pytest.raises(InputError, match=message):
        taken(names, **settings)


def test_a_split_of_a_file_or_of_a_fraction_is_refused(taken, tmp_path):
    with pytest.raises(InputError, match="no folder of data files, so it has no a"):
        taken(["a.csv"], train=f"{tmp_path}/a.csv", splits={"train": "a"})
    with pytest.raises(ValueError, match=r"folder in data\.validation"):
        DataConfig(train="a", splits={"validation": "test"})


@pytest.fixture
def corpus(tmp_path):
    for seed, split in enumerate(("train", "test")):
        saved(tmp_path / f"corpus/{split}.txt", prose(50 + seed, seed))
    return tmp_path / "corpus"


def config(train, output, steps=4):
    data, training = {"validation": None}, {"duration": f"{steps} steps"}
    return config_for(train, output, {"tokenizer": "byte"}, data=data, training=training)


def test_a_run_trains_on_the_train_split_alone_and_evaluate_takes_the_test_split(corpus, tmp_path, monkeypatch):
    assert "leaves out the other splits: test" in " ".join(
        str(orchestrator.plan(config(corpus, tmp_path / "a"))).split()
    )
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that it is put back after evaluate has set it
    orchestrator.run(config(corpus, tmp_path / "folder"), in_process=True)
    orchestrator.run(config(corpus / "train.txt", tmp_path / "file"), in_process=True)
    assert largest_difference(weights(tmp_path / "folder"), weights(tmp_path / "file")) == 0
    of_folder, of_file = (
        json.loads(CliRunner().invoke(main, ["evaluate", f"{tmp_path}/folder", "--data", str(at), "--json"]).stdout)
        for at in (corpus, corpus / "test.txt")
    )
    assert of_folder == of_file and of_file["loss"] > 0


def test_a_run_that_was_started_on_all_the_files_goes_on_with_them_and_is_warned(corpus, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.tasks.selection.select", lambda *_: Selection())
        orchestrator.run(config(corpus, tmp_path / "old", steps=2), in_process=True)
    assert "selection" not in json.loads((tmp_path / "old/task.json").read_text())["fitted"]
    orchestrator.run(config(corpus, tmp_path / "old"), in_process=True, extend=True)
    assert "continues with all the files" in " ".join(capsys.readouterr().out.split())
    orchestrator.run(config(corpus / "**", tmp_path / "all"), in_process=True)
    assert largest_difference(weights(tmp_path / "old"), weights(tmp_path / "all")) == 0
