"""`task.options` of the built-in huggingface task."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from orchestrator.config.data import Texts
from orchestrator.config.fields import Count, Real, Section, Text, auto_or_count, one_of


class LoraOptions(Section):
    rank: Count = 8
    alpha: Annotated[Real, Field(gt=0)] = 16.0
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    modules: Texts = Field(default=[])
    """The ends of the names of the layers to adapt. None named means every linear layer below the head."""


class HuggingFaceOptions(Section):
    model: Text
    revision: Text | None = None
    objective: Annotated[Literal["auto", "classification", "causal"], one_of("auto", "classification", "causal")] = (
        "auto"
    )
    text: Texts = Field(default=[])
    prompt: Text | None = None
    completion: Text | None = None
    messages: Text | None = None
    chat_template: Text | None = None
    max_length: Annotated[int | Literal["auto"], auto_or_count] = "auto"
    max_new_tokens: Count = 256
    method: Annotated[Literal["full", "head", "lora"], one_of("full", "head", "lora")] = "full"
    lora: LoraOptions | None = None
    activation_checkpointing: bool = False

    @field_validator("lora")
    @classmethod
    def _goes_with_the_method(cls, lora: LoraOptions | None, info: ValidationInfo) -> LoraOptions | None:
        if info.data.get("method", "lora") == "lora":
            return lora or LoraOptions()
        if lora is not None:
            raise ValueError("these settings need `method: lora`. Choose that method, or set this to null.")
        return None

    @field_validator("text")
    @classmethod
    def _one_text_or_a_pair(cls, columns: list[str]) -> list[str]:
        if len(columns) > 2:
            raise ValueError(f"expected one column or a pair, not {len(columns)}.")
        return columns

    @model_validator(mode="after")
    def _one_kind_of_row(self) -> Self:
        if sum(map(bool, (self.text, self.prompt or self.completion, self.messages))) > 1:
            raise ValueError("name the columns of one kind of row: text, or prompt and completion, or messages.")
        return self
