"""`task.options` of the built-in language-model task."""

from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from orchestrator.config.fields import Count, Real, Section, Text, one_of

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


class LanguageModelOptions(Section):
    """What is None comes from the run in `task.init_from`, or else from GPT-2 small."""

    preset: Annotated[str, one_of(*PRESETS, aliases=_PRESET_NAMES)] | None = None
    layers: Count | None = None
    heads: Count | None = None
    width: Count | None = None
    context: Count | None = None
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    tokenizer: Annotated[Text, AfterValidator(lambda name: _TOKENIZER_NAMES.get(name.lower(), name))] | None = None
    vocabulary_size: Annotated[Count, Field(lt=2**31)] | None = None
    text: Text = "text"

    @field_validator("vocabulary_size")
    @classmethod
    def _stands_in_for_a_tokenizer(cls, size: int | None, info: ValidationInfo) -> int | None:
        if size is not None and info.data.get("tokenizer") is not None:
            raise ValueError("this is for .bin files without a tokenizer. A tokenizer has its own size, so remove one.")
        return size
