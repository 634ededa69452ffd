"""The `language-model` task's entry in the registry: its options, and a starter project about a ship's log."""

import random
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from orchestrator.config.fields import Count, Real, Section, Text, one_of
from orchestrator.errors import InputError
from orchestrator.registry import TaskSpec
from orchestrator.tasks.starter import InitRequest, Settings, Starter, data_settings, default_settings

PRESETS = {
    "small": {"layers": 12, "heads": 12, "width": 768, "context": 1024},
    "medium": {"layers": 24, "heads": 16, "width": 1024, "context": 1024},
    "large": {"layers": 36, "heads": 20, "width": 1280, "context": 1024},
    "xl": {"layers": 48, "heads": 25, "width": 1600, "context": 1024},
}
CHARACTERS, BYTES, GPT2_TOKENIZER = "character", "byte", "gpt2"
_PRESET_NAMES = {"gpt2": "small"} | {f"gpt2-{name}": name for name in PRESETS}
_TOKENIZER_NAMES = {
    **dict.fromkeys(("char", "chars", "character", "characters"), CHARACTERS),
    **dict.fromkeys(("byte", "bytes"), BYTES),
    **dict.fromkeys(("gpt2", "openai-community/gpt2"), GPT2_TOKENIZER),
}

_DAYS, _CONTEXT = 1200, 64
_PHRASES = (
    ("At dawn", "At noon", "By evening", "After the storm", "In thick fog"),
    ("the captain", "the cook", "the lookout", "our navigator", "the youngest hand"),
    ("sighted", "drew", "dreamt of", "asked about", "steered clear of"),
    ("a green island.", "two whales.", "the northern reef.", "a drifting boat.", "the harbour lights."),
)


class LanguageModelOptions(Section):
    """What is None comes from the run in `task.init_from`, or else from GPT-2 small."""

    preset: Annotated[str, one_of(*PRESETS, aliases=_PRESET_NAMES)] | None = Field(
        default=None,
        description="GPT-2's size: `small`, `medium`, `large` or `xl`; or `gpt2`, `gpt2-medium` and so on",
        json_schema_extra={"default": "small"},
    )
    layers: Count | None = Field(default=None, description="replaces the preset's number of layers")
    heads: Count | None = Field(default=None, description="replaces the preset's number of attention heads")
    width: Count | None = Field(default=None, description="replaces the preset's width")
    context: Count | None = Field(default=None, description="replaces the preset's context, the tokens of one example")
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(
        default=0.0, description="on the embeddings, the attention weights and both outputs of each layer"
    )
    tokenizer: Annotated[Text, AfterValidator(lambda name: _TOKENIZER_NAMES.get(name.lower(), name))] | None = Field(
        default=None,
        description="`character`, `byte`, or the name or folder of a Hugging Face tokenizer",
        json_schema_extra={"default": GPT2_TOKENIZER},
    )
    vocabulary_size: Annotated[Count, Field(lt=2**31)] | None = Field(
        default=None, description="in place of a tokenizer, for `.bin` files. Such a run cannot `generate`"
    )
    text: Text = Field(default="text", description="the column of a table that holds the text")

    @field_validator("vocabulary_size")
    @classmethod
    def _stands_in_for_a_tokenizer(cls, size: int | None, info: ValidationInfo) -> int | None:
        if size is not None and info.data.get("tokenizer") is not None:
            raise ValueError("this is for .bin files without a tokenizer. A tokenizer has its own size, so remove one.")
        return size


def starter(request: InitRequest) -> Starter:
    if "data.target" in request.given:
        raise InputError(
            "A language model has no --target. To name a table's column of text, add task.options.text=NAME."
        )
    settings: Settings = {
        "task.name": ("language-model", "GPT-2, which predicts the next token"),
        "task.options.tokenizer": ("byte", "byte, character, or a Hugging Face tokenizer such as gpt2"),
        "task.options.layers": (4 if request.has_data else 2, "small enough for a CPU; GPT-2 small has 12"),
        "task.options.heads": (4, "and 12"),
        "task.options.width": (128 if request.has_data else 64, "and 768"),
        "task.options.context": (_CONTEXT, "and 1024; the tokens of one example"),
        **data_settings("log.txt", "text, a table of texts, or a folder", validation=0.1),
        "training.clip_grad_norm": (1, ""),
        **default_settings(lr=1e-3 if request.has_data else 5e-3),
    }
    steps = 2000 if request.has_data else 400
    return Starter(settings, steps, max_epochs=20, max_batch_size=16, sample_examples=_DAYS, files=_ships_log)


def _ships_log() -> dict[str, bytes]:
    draw = random.Random(0)
    return {"log.txt": "".join(" ".join(map(draw.choice, _PHRASES)) + "\n" for _ in range(_DAYS)).encode()}


def _packages(values: Callable[[str], set[object]]) -> set[str]:
    has_ids = None not in values("vocabulary_size")
    return set() if has_ids or values("tokenizer") <= {CHARACTERS, BYTES} else {"transformers"}


SPEC = TaskSpec(
    "orchestrator.tasks.language_model.task:LanguageModelTask",
    LanguageModelOptions,
    starter,
    packages=_packages,
    data_files="orchestrator.tasks.language_model.corpus:data_files",
    extensions="orchestrator.tasks.language_model.corpus:IN_FOLDERS",
    plans_without_data=True,
    takes_mixtures=True,
    next_command="generate",
)
