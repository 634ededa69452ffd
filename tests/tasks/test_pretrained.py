"""The private names of transformers that we rely on."""

import json
from types import SimpleNamespace

import pytest
import transformers

from orchestrator.errors import InputError
from orchestrator.tasks.pretrained import from_files, portable_generation_config, uses_sdpa

CONFIG = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 1}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_models_config_names_its_attention(attention):
    config = transformers.GPT2Config(**CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    assert uses_sdpa(model.config) == (attention == "sdpa")


def test_a_config_that_does_not_name_its_attention_is_not_taken_for_sdpa():
    assert not uses_sdpa(SimpleNamespace())


def test_generation_settings_lose_only_the_mark_that_they_came_from_the_models_config(tmp_path):
    transformers.GenerationConfig.from_model_config(transformers.GPT2Config(**CONFIG)).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert saved == portable_generation_config(saved) | {"_from_model_config": True}
    assert "_from_model_config" not in portable_generation_config(saved)


def test_stored_files_are_written_only_inside_their_own_folder():
    with pytest.raises(InputError, match=r"task\.json.*\.\./config\.json"):
        from_files(transformers.AutoConfig, {"../config.json": "{}"})
