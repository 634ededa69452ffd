import json

import numpy as np
import pytest

from orchestrator.config.loading import load_config
from orchestrator.config.yaml_io import dump_yaml, parse_yaml, read_document
from orchestrator.errors import InputError

START = "task:\n  name: task.py:Mine\n  options:\n"
END = "training: {duration: 1 epoch}\n"
CONFIG = {"task": {"name": "task.py:Mine"}, "training": {"duration": "1 epoch"}}


def nested(levels):
    value = 0
    for _ in range(levels):
        value = [value]
    return value


def multiplied(first, template, times=30):
    """Each line holds the one before it twice."""
    return [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} " + template.replace("*", f"*a{n}") for n in range(times))]


def with_options(tmp_path, lines):
    path = tmp_path / "config.yaml"
    path.write_text(START + "".join(f"    {line}\n" for line in lines) + END)
    return path


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (multiplied("[0]", "[*, *]"), r":19: .*\*a14 .*100,000 keys"),
        (multiplied("{x: 0}", "{<<: [*, *]}"), "100,000 keys"),
        (multiplied("x" * 10_000, "[*, *]"), r"alias \*a\d .* 2 MB"),
        (multiplied("[0]", "[*]", times=100), r"alias \*a\d+ .* 64 levels"),
        (["a: &a [1, *a]"], r":4: .*\*a .*contains it"),
        (["a: &a {<<: *a}"], r":4: .*\*a .*contains it"),
        (["a: " + "[" * 100 + "]" * 100], ":4: .* 64 levels"),
        (["a:", "- " * 10_000 + "x"], ":5: .* 64 levels"),
        (["lr: {{ lr }}"], ":4: .*plain text"),
        (["a: !!bool perhaps"], "not valid YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_not_fit_in_memory_is_refused_at_its_line(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        load_config(with_options(tmp_path, lines))


def test_a_data_file_given_as_the_config_is_not_read_to_its_end(tmp_path):
    with (path := tmp_path / "data.csv").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InputError, match=r"data\.csv: .* 2 MB"):
        load_config(path)


def test_a_json_data_file_given_as_the_config_is_refused_by_its_size(tmp_path):
    (path := tmp_path / "data.json").write_text(json.dumps({"rows": [[1, 2]] * 40_000}))
    with pytest.raises(InputError, match=r"data\.json .* 100,000 keys"):
        load_config(path)


def test_a_table_of_labels_given_as_the_config_gets_one_message(tmp_path):
    (path := tmp_path / "labels.yaml").write_text("".join(f"image{n}: cat\n" for n in range(200)))
    with pytest.raises(InputError, match=r"^\S+labels\.yaml: expected sections[^\n]*$"):
        load_config(path)


def test_aliases_merges_and_nesting_within_the_limits_keep_their_meaning(tmp_path):
    deepest = "[" * 61 + "0" + "]" * 61
    path = with_options(tmp_path, ["a: &a {x: 1, y: 2}", "b: {<<: *a, y: 3}", "c: [*a, *a]", f"d: {deepest}"])
    config, _ = load_config(path)
    a = {"x": 1, "y": 2}
    assert config.task.options == {"a": a, "b": {"x": 1, "y": 3}, "c": [a, a], "d": nested(61)}
    assert parse_yaml(dump_yaml(config.model_dump()))["task"]["options"] == config.task.options
    with pytest.raises(InputError, match="limit of 64 levels"):
        load_config(with_options(tmp_path, [f"d: [{deepest}]"]))


def containing_itself():
    value = []
    value.append(value)
    return value


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(10_000), "limit of 64 levels"),
        (lambda: doubled(40), "100,000 keys"),
        (lambda: np.broadcast_to(0.0, (10**6, 10**6)), "100,000 keys"),
        (lambda: "x" * 3_000_000, "limit of 2 MB"),
        (containing_itself, "a value contains itself"),
    ],
)
def test_a_dict_has_the_same_limits_as_a_config_and_as_an_override(make, message):
    with pytest.raises(InputError, match=message):
        load_config(CONFIG | {"task": {"name": "task.py:Mine", "options": {"a": make()}}})
    with pytest.raises(InputError, match=rf"override task\.options\.a.*{message}"):
        load_config(CONFIG, {"task.options.a": make()})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.options.a=" + "[" * 100, "limit of 64 levels"),
        ("task.options" + ".a" * 10_000 + "=1", "limit of 64 levels"),
        ("task.options={" + ", ".join(multiplied("[0]", "[*, *]")) + "}", "100,000 keys"),
        ("task.options.a=[&a [*a]]", "contains it"),
    ],
    ids=["brackets", "dots", "aliases", "itself"],
)
def test_an_override_on_the_command_line_has_them_too(override, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_config(CONFIG, [override])
    assert len(str(refusal.value)) < 300


def test_a_config_is_not_stored_if_a_resume_could_not_read_it():
    config, _ = load_config(CONFIG, {"task.options.a": [0] * 60_000, "task.options.b": [0] * 60_000})
    with pytest.raises(InputError, match=r"defaults.* 100,000"):
        dump_yaml(config.model_dump())


@pytest.mark.parametrize("content", [b"\xff", b"a: [", b"- a", b"a: 1\n---\nb: 2", b"a: &a [*a]"])
def test_a_downloaded_config_is_named_by_its_uri(tmp_path, content):
    (path := tmp_path / "download.yaml").write_bytes(content)
    with pytest.raises(InputError, match=r"^s3://bucket/config\.yaml:"):
        read_document(path, "s3://bucket/config.yaml")
