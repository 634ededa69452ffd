"""The huggingface task's options, its starter project and its registry entry.

The starter has short reviews to classify and a tiny untrained model, so that nothing is downloaded.
"""

import json
import random
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from orchestrator.config.data import Texts
from orchestrator.config.fields import Count, Real, Section, Text, auto_or_count, one_of
from orchestrator.errors import InputError
from orchestrator.installation import require
from orchestrator.registry import TaskSpec
from orchestrator.tasks.pretrained import import_transformers
from orchestrator.tasks.starter import InitRequest, Settings, Starter, data_settings, default_settings

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

_ROWS = 600
_LARGE = 10**9  # parameters
_CLASSIFIER_MODEL, _CAUSAL_MODEL = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
_OPENINGS = ("", "honestly", "to my surprise", "after a week of use", "my neighbour agrees that")
_THINGS = ("the kettle", "this lamp", "the battery", "the delivery", "its handle", "the manual")
_DEGREES = ("is", "was", "seems quite", "turned out really")
_VERDICTS = {
    "positive": ("excellent", "sturdy", "delightful", "reliable", "superb", "good"),
    "negative": ("awful", "flimsy", "disappointing", "useless", "dreadful", "bad"),
}


class LoraOptions(Section):
    rank: Count = Field(default=8, description="the rank of each adapter")
    alpha: Annotated[Real, Field(gt=0)] = Field(default=16.0, description="an adapter is scaled by alpha / rank")
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(default=0.0, description="on an adapter's input")
    modules: Texts = Field(
        default=[],
        description="the ends of linear layers' names, such as `[q_proj, v_proj]`; `[]` is all below the head",
    )
    experts: bool = Field(default=False, description="also adapts every expert of a mixture of experts")
    modules_to_save: Texts = Field(
        default=[], description="the modules that train in full beside the adapters, such as `[embed_tokens, lm_head]`"
    )


class MessageFields(Section):
    role: Text | None = Field(default=None, description="a message's key for who speaks; `null` is `role` or `from`")
    content: Text | None = Field(default=None, description="its key for what is said; `null` is `content` or `value`")
    weight: Text | None = Field(default=None, description="its key for whether a turn is learnt; `null` is `weight`")

    @property
    def renamed(self) -> dict[str, str]:
        """Our name for each key of the files."""
        return {theirs: ours for ours, theirs in self.model_dump().items() if theirs}


class HuggingFaceOptions(Section):
    model: Text = Field(
        description="a name on the Hugging Face Hub, or a folder that `save_pretrained` or `export` wrote"
    )
    revision: Text | None = Field(default=None, description="a branch, tag or commit on the hub; `null` is `main`")
    pretrained: bool = Field(
        default=True, description="`false` starts from random weights. `model` may then be a type, such as `llama`"
    )
    config: dict[str, Any] = Field(default={}, description="changes to the model's config.json")
    tokenizer: Text | None = Field(default=None, description="a name or folder whose tokenizer replaces the model's")
    new_tokens: Texts = Field(
        default=[], description="special tokens to add. The embeddings then train, under LoRA too"
    )
    eos_token: Text | None = Field(
        default=None, description="replaces the end-of-text token, and is added if it is new"
    )
    objective: Annotated[
        Literal["auto", "classification", "causal", "preference", "seq2seq"],
        one_of(
            "auto", "classification", "causal", "preference", "seq2seq", aliases={"dpo": "preference", "sft": "causal"}
        ),
    ] = Field(
        default="auto",
        description="`classification`, `causal`, `preference` (DPO) or `seq2seq`; `auto` goes by `data.target`, the "
        "model and the columns",
    )
    beta: Annotated[Real, Field(gt=0)] | None = Field(
        default=None, description="how near DPO keeps to the reference model; `null` is 0.1"
    )
    router_loss: Annotated[Real, Field(ge=0)] | Literal["auto"] | None = Field(
        default=None,
        description="the weight of the routers' load-balancing loss; `auto` is the model's own, and `null` is none",
    )
    text: Texts = Field(default=[], description="the column of plain text, or for classification one column or a pair")
    prompt: Text | None = Field(default=None, description="the column of prompts")
    completion: Text | None = Field(default=None, description="the column of their completions")
    messages: Text | None = Field(default=None, description="the column of chats")
    chosen: Text | None = Field(default=None, description="the column of preferred answers")
    rejected: Text | None = Field(default=None, description="the column of the answers that they are preferred to")
    message_fields: MessageFields = Field(default=MessageFields(), description="other names of a message's keys")
    roles: dict[Text, Text] = Field(default={}, description="other names of roles, as in `{bot: assistant}`")
    as_chat: bool = Field(
        default=False, description="takes a prompt and its answer in plain text as a user's and an assistant's turn"
    )
    prefix: Text | None = Field(
        default=None, description="for `seq2seq`, the text before each prompt, such as `summarize: `"
    )
    concatenate: bool = Field(
        default=False,
        description="joins rows of plain text and cuts them into windows of `max_length`, as is done with text files",
    )
    packing: bool = Field(
        default=False, description="joins a micro-batch's rows without padding, and keeps attention inside each row"
    )
    chat_template: Text | None = Field(
        default=None, description="the text of a Jinja template, in place of the tokenizer's"
    )
    ignore: Texts = Field(
        default=[],
        description="the fields of messages, and columns such as `tools`, to leave out of a causal model's rows",
    )
    max_length: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto", description="the tokens at which a row is cut; `auto` is the model's context, up to 2,048"
    )
    max_new_tokens: Count = Field(default=256, description="the longest completion that `predict` writes")
    method: Annotated[Literal["full", "head", "lora"], one_of("full", "head", "lora")] = Field(
        default="full", description="which weights train: `full`, `head` or `lora`"
    )
    lora: LoraOptions | None = Field(default=None, description="the adapters of `method: lora`")
    quantize: Annotated[Literal["nf4"], one_of("nf4")] | None = Field(
        default=None, description="`nf4` holds the linear layers under the adapters in 4 bits, which is QLoRA"
    )
    activation_checkpointing: bool = Field(
        default=False,
        description="runs each layer again in the backward pass, to save memory; the weights are the same",
    )

    @field_validator("lora")
    @classmethod
    def _goes_with_the_method(cls, lora: LoraOptions | None, info: ValidationInfo) -> LoraOptions | None:
        if info.data.get("method", "lora") == "lora":
            return lora or LoraOptions()
        if lora is not None:
            raise ValueError("these settings need `method: lora`. Choose that method, or set this to null.")
        return None

    @field_validator("quantize")
    @classmethod
    def _only_adapters_train(cls, quantize: str | None, info: ValidationInfo) -> str | None:
        if quantize and info.data.get("method", "lora") != "lora":
            raise ValueError("4-bit weights cannot train. Choose `method: lora`, or set this to null.")
        return quantize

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
        if (self.chosen or self.rejected) and (self.text or self.completion or self.messages):
            raise ValueError("chosen and rejected go with a prompt, and with no text, completion or messages.")
        if not self.pretrained and self.method != "full":
            raise ValueError("random weights must all train. Choose `method: full`, or set pretrained to true.")
        return self


def _starter(request: InitRequest) -> Starter:
    require("The huggingface task", "transformers")
    classifies = not request.has_data or "data.target" in request.given
    settings: Settings = {
        "task.name": ("huggingface", "fine-tunes a transformers model to classify text or to write it"),
        "task.options.model": (
            _CLASSIFIER_MODEL if classifies else _CAUSAL_MODEL,
            "a name on the Hugging Face Hub, or a folder",
        ),
        "task.options.method": ("full", "or head, or lora; those take a learning rate near 1e-3"),
        **data_settings("reviews.jsonl", "a table of texts, prompts and completions, or chats"),
        "data.target": (None if request.has_data else "label", "the column of classes; null learns to write the text"),
        "training.micro_batch_size": (8, "set, so that dropout is the same on any number of GPUs"),
        "training.group_by_length": (True, "saves padding"),
        "training.clip_grad_norm": (1, ""),
        **default_settings(lr=5e-5 if request.given.get("task.options.method", "full") == "full" else 1e-3),
    }
    if (model := request.given.get("task.options.model")) and (size := _parameter_count(model, request)) >= _LARGE:
        settings |= _lean_settings(size, request.given.get("task.options.method", "lora"))
    made = Starter(settings, steps=5000, max_epochs=3, max_batch_size=32, sample_examples=_ROWS, files=_reviews)
    if request.has_data or "task.options.model" in request.given:
        return made
    stand_in: Settings = {
        "task.options.model": ("tiny-bert", f"untrained, so that nothing is downloaded. Try {_CLASSIFIER_MODEL}"),
        "optimizer.lr": (3e-3, "lower it to about 5e-5 for a pretrained model"),
    }
    return replace(made, settings=settings | stand_in, max_epochs=5, files=lambda: _reviews() | _tiny_bert())


def _parameter_count(name: object, request: InitRequest) -> int:
    """0 for a model that cannot be had, which reading the data or the first run then reports."""
    import torch

    transformers, revision = import_transformers("The huggingface task"), request.given.get("task.options.revision")
    with suppress(Exception), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return int(transformers.AutoModel.from_config(config, trust_remote_code=False).num_parameters())
    return 0


def _lean_settings(parameters: int, method: object) -> Settings:
    settings: Settings = {
        "task.options.method": ("lora", f"for {parameters / 1e9:.1f}B parameters; `plan` says what full would need"),
        "task.options.activation_checkpointing": (True, "a third more compute, and far less memory"),
        "training.precision": ("bfloat16", "float16 on a V100 or a T4"),
        "training.micro_batch_size": (2, "raise it while `plan` shows room"),
        "training.sharding": ("auto", "divides the model among the GPUs where one cannot hold it"),
        "optimizer.lr": (1e-5 if method == "full" else 2e-4, "never scaled by hand for the number of GPUs"),
    }
    if method != "full":
        settings["training.frozen_dtype"] = ("bfloat16", "halves the frozen weights; keep it the same as precision")
    if method == "lora":
        settings["task.options.quantize"] = (None, "nf4 is QLoRA: about a third of the memory, and slower")
    return settings


def _reviews() -> dict[str, bytes]:
    draw, lines = random.Random(0), []
    for label in draw.choices([*_VERDICTS], k=_ROWS):
        text = " ".join(map(draw.choice, (_OPENINGS, _THINGS, _DEGREES, _VERDICTS[label])))
        lines.append(json.dumps({"text": text.strip().capitalize(), "label": label}) + "\n")
    return {"reviews.jsonl": "".join(lines).encode()}


def _tiny_bert() -> dict[str, bytes]:
    import torch

    transformers = import_transformers("The huggingface task")
    phrases = (*_OPENINGS, *_THINGS, *_DEGREES, *_VERDICTS["positive"], *_VERDICTS["negative"])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(phrases).split()))]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=64, **sizes)
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
        transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
        return {f"tiny-bert/{path.name}": path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _check_same_alpha(origin: "Config", config: "Config") -> None:
    was, now = ((one.task.options["lora"] or LoraOptions().model_dump())["alpha"] for one in (origin, config))
    if was != now and origin.task.options["method"] == "lora":
        message = f"task.init_from: that run's adapters were learnt with lora.alpha {was:g}. Keep it, or export them."
        raise InputError(message, key="task.init_from")


def _packages(values: Callable[[str], Collection[Any]]) -> set[str]:
    wanted = {"transformers": True, "peft": "lora" in values("method"), "bitsandbytes": "nf4" in values("quantize")}
    return {name for name, is_wanted in wanted.items() if is_wanted}


SPEC = TaskSpec(
    "orchestrator.tasks.huggingface.task:HuggingFaceTask",
    HuggingFaceOptions,
    _starter,
    packages=_packages,
    data_files="orchestrator.tasks.huggingface.data:data_files",
    takes_mixtures=True,
    check_origin=_check_same_alpha,
)
