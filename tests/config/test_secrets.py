import pytest

from orchestrator.config.secrets import Secrets, is_secret


@pytest.mark.parametrize(
    "name",
    ["token", "task.options.hf_token", "apiKey", "WANDB_API_KEY", "db.password", "aws_secret_access_key", "X-Api-Key"],
)
def test_these_names_hold_a_secret(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name", ["tokenizer", "max_new_tokens", "pad_token", "eos_token_id", "token_dropout", "key_dim", "key", "author"]
)
def test_these_names_do_not(name):
    assert not is_secret(name)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgres://me:pa/ss@db/x", "postgres://(hidden)@db/x"),
        ("https://abc123@host/repo.git", "https://(hidden)@host/repo.git"),
        ("see https://host/f?a=1&X-Amz-Signature=abc&b=2", "see https://host/f?a=1&X-Amz-Signature=(hidden)&b=2"),
        (f"refused hf_{'a' * 34}.", "refused (hidden)."),
        ("https://host/a@b and sorted(key=len)", "https://host/a@b and sorted(key=len)"),
    ],
)
def test_a_secret_is_known_by_its_form(text, shown):
    assert Secrets().redact(text) == shown


def test_a_settings_or_variables_secret_is_hidden_wherever_it_is_repeated(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-shell")
    settings = {"sources": [{"password": "swordfish", "user": "me"}], "use_auth_token": True, "token": "ab"}
    secrets = Secrets(settings)
    hidden = {"sources": [{"password": "(hidden)", "user": "me"}], "use_auth_token": True, "token": "(hidden)"}
    assert secrets.redact(settings) == hidden
    assert secrets.redact("about 'swordfish' or from-the-shell") == "about '(hidden)' or (hidden)"


def test_a_dotted_key_within_a_secret_is_hidden_and_a_models_own_words_are_not():
    settings = {"task.options.auth.pin": "123", "task.options.sos_token": "<sos>", "forward_pass": "single"}
    assert Secrets(settings).redact(settings) == settings | {"task.options.auth.pin": "(hidden)"}
