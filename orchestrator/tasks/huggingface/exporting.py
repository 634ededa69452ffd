"""A folder that transformers loads without peft or orchestrator."""

import json
from pathlib import Path
from typing import Any

from orchestrator.tasks.huggingface.base import library
from orchestrator.tasks.huggingface.fitted import Reading
from orchestrator.tasks.huggingface.lora import merged_weights
from orchestrator.tasks.pretrained import from_files


def export(model: Any, reading: Reading, generation: dict[str, Any] | None, folder: Path) -> None:
    model.save_pretrained(folder, state_dict=merged_weights(model))
    tokenizer = from_files(library().AutoTokenizer, reading.tokenizer)
    tokenizer.chat_template = reading.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    if generation is not None:
        # With this key, transformers would go by config.json, which does not know the template's stop tokens.
        settings = {name: value for name, value in generation.items() if name != "_from_model_config"}
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
