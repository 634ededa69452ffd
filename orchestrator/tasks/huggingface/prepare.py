"""Checking the base model and the data before training, and describing both for the plan."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import held_out_fractions, locations_of
from orchestrator.data.tables import Labels, Table
from orchestrator.data.tables.sheet import matching
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.builtin import Findings, case_variants
from orchestrator.tasks.huggingface.chat import TEMPLATE_KEY, choose_template
from orchestrator.tasks.huggingface.conversations import TOOLS
from orchestrator.tasks.huggingface.data import RowStats, TableSource, TokenizedRows, TokenizedSplit, class_indices
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.model import DENSE_MODEL_TYPES, BaseCheckpoint, auto_class, count_parameters
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import (
    EncoderSettings,
    HuggingFaceState,
    TextColumns,
    context_length,
    model_error,
)
from orchestrator.tasks.pretrained import as_files

_AUTO_MAX_LENGTH = 2048  # one stray row as long as a modern context would run out of memory hours into a run
_LENGTH_KEY = "task.options.max_length"
_FEW_CLASSES = 20
_CAUSAL_COLUMNS: dict[Literal["text", "completion", "chat"], tuple[str, ...]] = {
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
_CLASSIFICATION_COLUMNS = (
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
)


class TextPreparation:
    """One reading of the data and the base model for a new run, which gathers the plan's description and warnings."""

    def __init__(self, data: DataConfig, options: HuggingFaceOptions, origin: HuggingFaceState | None) -> None:
        self._data, self._options, self._origin = data, options, origin
        self._findings = Findings()
        expected = _expected_names(options, data.target)
        locations = locations_of(data)
        train = TableSource(locations.pop("train"), data, expected)
        first_rows = next(train.pieces())
        self._conventions, self._names = first_rows.conventions(), first_rows.names
        held_out = {split: TableSource(at, data, expected, self._conventions) for split, at in locations.items()}
        self._sources = {"train": train} | held_out
        self._columns = _choose_columns(first_rows, options, data.target)
        self._classifies = self._columns.kind == "classification"
        self._base = BaseCheckpoint.pinned(options.model, options.revision)
        self._config = self._base.config()
        auto_class(self._config, classifies=self._classifies)  # refuses a wrong model before the data is tokenized
        self._encoder = Encoder(self._encoder_settings())

    def run(self, seed: int, *, estimate: bool) -> tuple[HuggingFaceState, dict[str, TokenizedSplit]]:
        """Tokenize and check the data. Return the state to store, and the splits."""
        config, base = self._config, self._base
        self._findings.description.append(_describe_objective(self._columns) + self._what_is_unread())
        rows, sizes = {}, {}
        for split in self._sources:
            rows[split], sizes[split] = self._tokenize(split, estimate=estimate)
        is_sample = sizes["train"] > rows["train"].summary.rows
        base_classes = _classes_of_head(config) if self._classifies else []
        classes = self._choose_classes(rows, base_classes, is_sample=is_sample) if self._classifies else []
        self._describe_model()

        splits = {
            split: replace(source.split(rows[split], classes, self._columns.target), chosen=range(sizes[split]))
            for split, source in self._sources.items()
        }
        splits |= _in_proportion(splits["train"], self._data) if is_sample else splits["train"].divide(self._data, seed)
        if not estimate:
            base.fetch_weights()
        is_dense = config.model_type in DENSE_MODEL_TYPES and not getattr(config, "add_cross_attention", False)
        state = HuggingFaceState(
            reading=self._encoder.reading,
            revision=base.revision,
            config=as_files(config),
            generation={} if self._classifies else base.generation(),
            classes=classes,
            resets_head=bool(base_classes) and classes != base_classes,
            uses_all_parameters=is_dense,
            checksums={split: found.summary.checksum for split, found in rows.items()},
            conventions=self._conventions,
            description=self._findings.description,
            warnings=self._findings.warnings,
        )
        return state, splits

    def _encoder_settings(self) -> EncoderSettings:
        """Settle the tokenizer, its padding and template, and the maximum length."""
        columns, options, origin, name = self._columns, self._options, self._origin, self._base.name
        tokenizer, template = self._base.tokenizer(), None
        if origin and origin.reading.load_tokenizer().get_vocab() != tokenizer.get_vocab():
            problem = f"task.init_from was trained with another vocabulary than {name} has"
            raise InputError(f"{problem}. Set task.options.model as in that run.", key="task.init_from")
        if self._classifies:
            _agree_on_padding(tokenizer, self._config, name)
        elif columns.kind != "chat" and tokenizer.eos_token_id is None:
            raise model_error(f"the tokenizer of {name} has no end-of-text token to end a row with.")
        if columns.kind == "chat":
            inherited = origin.reading.chat_template if origin else None
            template = choose_template(tokenizer, options.chat_template or inherited, name)
        elif options.chat_template:
            message = f"{TEMPLATE_KEY} is for rows of messages, which these are not. Remove it."
            raise InputError(message, key=TEMPLATE_KEY)

        context = context_length(self._config, tokenizer, classifies=self._classifies)
        length = min(context, _AUTO_MAX_LENGTH) if options.max_length == "auto" else options.max_length
        minimum = tokenizer.num_special_tokens_to_add(pair=len(columns.inputs) > 1) + 2
        if not minimum <= length <= context:
            raise InputError(f"{_LENGTH_KEY} must lie between {minimum} and {context:,} for {name}.", key=_LENGTH_KEY)
        return EncoderSettings(
            columns=columns,
            tokenizer=as_files(tokenizer),
            max_length=length,
            chat_template=template,
            ignore=options.ignore,
        )

    def _what_is_unread(self) -> str:
        encoder = self._encoder
        tools = matching(TOOLS, self._names) if encoder.chat and TOOLS not in encoder.ignored else []
        unread = [repr(name) for name in self._names if name not in (*self._columns.names, *tools)]
        has_template = self._columns.kind == "completion" and encoder.tokenizer.chat_template
        said = " The model's chat template is not used: that takes messages." if has_template else ""
        return said + (f" Not read: {abbreviated_list(unread)}." if unread else "")

    def _tokenize(self, split: str, *, estimate: bool) -> tuple[TokenizedRows, int]:
        """Return a split's checked rows, which with `estimate` may be only the first, and its size."""
        source = self._sources[split]
        rows, estimated = source.sample(self._encoder) if estimate else (source.rows(self._encoder), None)
        size = estimated or rows.summary.rows
        check_tokens(rows.summary, self._config)
        if rows.summary.blank == size:
            message = f"No row of data.{split} has anything to learn: in each, {self._why_blank()}."
            raise InputError(message, key=f"data.{split}")
        self._describe_rows(split, rows.summary, size)
        if split != "train" and (shared := {*map(str, source.files)} & {*map(str, self._sources["train"].files)}):
            both = abbreviated_list(sorted(shared))
            self._findings.warnings.append(f"data.{split} is not held out: data.train also has {both}.")
        return rows, size

    def _choose_classes(self, rows: dict[str, TokenizedRows], base_classes: list[str], *, is_sample: bool) -> list[str]:
        """Choose the classes, and put them in the model's config. A head that knows every label keeps its own."""
        # A sample may lack classes that the other splits have.
        labels = [label for split in (rows if is_sample else ["train"]) for label in rows[split].summary.labels]
        earlier = self._origin.classes if self._origin else []
        owner, known = ("task.init_from", earlier) if earlier else ("the checkpoint", base_classes)
        if (class_indices(labels, known) >= 0).all():
            classes, head = known, f"They are those of {owner}, whose head is kept."
        else:
            classes, head = [str(label) for label in Labels.of(pa.array(labels)).values], "The head is new."
            if len(earlier) == len(classes):
                head = f"The head starts from that of {owner}."
                self._findings.warnings.append(
                    f"The head of {owner} fits, but learnt other classes: {abbreviated_list(known)}."
                )
            elif known:
                head = f"Those of {owner} are {abbreviated_list(known)}, so the head's last layer is new."
        self._describe_classes(classes, rows["train"], head, is_sample=is_sample)
        if not is_sample:
            is_asked_for = self._options.objective != "auto"
            _check_classes(str(self._columns.target), classes, rows["train"].summary.rows, is_asked_for=is_asked_for)
        self._config.id2label = dict(enumerate(classes))
        self._config.label2id = {name: number for number, name in enumerate(classes)}
        self._config.problem_type = "single_label_classification" if len(classes) > 1 else None
        return classes

    def _describe_rows(self, split: str, summary: RowStats, size: int) -> None:
        source, max_length, is_sample = self._sources[split], self._encoder.reading.max_length, size > summary.rows
        files = source.files[0].path if len(source.files) == 1 else f"{len(source.files):,} files"
        about, among = ("about ", f"the first {summary.rows:,} rows") if is_sample else ("", f"{summary.rows:,} rows")
        scored = "" if self._classifies else f", of which {summary.scored:,} are scored"
        parts = [
            f"data.{split} has {about}{size:,} rows in {files}",
            f"{among if is_sample else 'they'} have {summary.tokens:,} tokens{scored}",
            f"the longest has {summary.longest:,}, and {summary.cut:,} are cut at {max_length:,}",
            *summary.notes,
            *([f"files such as {source.passed_over[0]} are left out"] if source.passed_over else []),
        ]
        self._findings.description.append("; ".join(parts) + ".")
        self._findings.warnings += summary.warnings
        if summary.cut > summary.rows / 10:
            self._findings.warnings.append(
                f"In data.{split}, {summary.cut:,} of {among} lose their end at {max_length:,} tokens ({_LENGTH_KEY})."
            )
        if summary.blank:
            lack = "no text" if self._classifies else f"nothing to learn, as {self._why_blank()}"
            self._findings.warnings.append(
                f"In data.{split}, {summary.blank:,} of {among} have {lack}. The first is {summary.first_blank}."
            )

    def _why_blank(self) -> str:
        if self._columns.kind in ("text", "classification"):
            return "the text is empty"
        cause = (
            'no turn has the role "assistant" and a weight above 0,'
            if self._columns.kind == "chat"
            else "the completion is empty"
        )
        return f"{cause} or what comes before it fills all {self._encoder.reading.max_length:,} tokens ({_LENGTH_KEY})"

    def _describe_classes(self, classes: list[str], rows: TokenizedRows, head: str, *, is_sample: bool) -> None:
        positive = f" F1 and AUROC take {classes[1]} as positive." if len(classes) == 2 else ""
        where = " in the first rows" if is_sample else ""
        self._findings.description.append(
            f"Classes{where} ({len(classes):,}): {abbreviated_list(classes, 10)}.{positive} {head}"
        )
        if alike := case_variants(classes):
            self._findings.warnings.append(
                f"Classes that differ only in letter case are kept apart: {abbreviated_list(alike)}."
            )
        lone = [rows.summary.labels[code] for code in np.flatnonzero(np.bincount(rows.codes) == 1)]
        if lone and not is_sample:
            self._findings.warnings.append(
                f"These classes have one row, and may be typing errors: {abbreviated_list(lone)}."
            )

    def _describe_model(self) -> None:
        options, revision = self._options, self._base.revision
        trained, total = count_parameters(self._config, options, classifies=self._classifies)
        method = {"full": "Full fine-tuning", "head": "Training the head alone"}.get(options.method)
        if lora := options.lora:
            method = f"LoRA of rank {lora.rank} on {', '.join(lora.modules) or 'every linear layer below the head'}"
            method += ", over 4-bit weights," if options.quantize else ""
        name = f"{options.model} at commit {revision[:12]}" if revision else options.model
        self._findings.description.append(f"The model is {name}. {method} changes {trained:,} of {total:,} parameters.")


def check_tokens(summary: RowStats, config: Any) -> None:
    """Refuse tokens for which the model has no embedding."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and summary.largest_token >= size:
        raise model_error(
            f"the tokenizer gives the token {summary.largest_token:,}, but the model has only {size:,} "
            "embeddings. If tokens were added, call resize_token_embeddings and save the model again."
        )


def _in_proportion(sample: TokenizedSplit, data: DataConfig) -> dict[str, TokenizedSplit]:
    sizes = {split: max(1, round(fraction * len(sample))) for split, fraction in held_out_fractions(data).items()}
    sizes["train"] = len(sample) - sum(sizes.values())
    return {split: replace(sample, chosen=range(size)) for split, size in sizes.items()}


def _expected_names(options: HuggingFaceOptions, target: str | None) -> list[str]:
    """The column names by which a text file's header line is recognised."""
    given = [name for name in (target, *options.text, options.prompt, options.completion, options.messages) if name]
    return given or [name for names in _CAUSAL_COLUMNS.values() for name in names]


def _choose_columns(table: Table, options: HuggingFaceOptions, target: str | None) -> TextColumns:
    if options.objective == "causal" and target:
        message = "data.target is for classification, but the objective is causal. Remove it."
        raise InputError(message, key="data.target")
    if options.objective == "classification" and not target:
        raise InputError(f"data.target must name the column of classes. {_list_columns(table)}", key="data.target")
    return _for_classification(table, options, target) if target else _for_causal(table, options)


def _for_classification(table: Table, options: HuggingFaceOptions, target: str) -> TextColumns:
    if options.prompt or options.completion or options.messages:
        raise InputError(
            "data.target asks for classification, which reads task.options.text and no prompt, completion or "
            "messages. Remove one or the other.",
            key="data.target",
        )
    target = table.find(target, "data.target")
    others = [name for name in table.names if name != target]
    texts = options.text or next((list(names) for names in _CLASSIFICATION_COLUMNS if _has_columns(others, names)), [])
    if not texts:
        texts = [name for name in others if isinstance(table.values(name)[0], str) and not table.holds_numbers(name)]
        if len(texts) != 1:
            message = f"task.options.text must name the column to classify, or a pair of them. {_list_columns(table)}"
            raise InputError(message, key="task.options.text")
    texts = [table.find(name, "task.options.text") for name in texts]
    if target in texts:
        raise InputError(f"task.options.text: {target!r} is the target, so it cannot be read.", key="task.options.text")
    return TextColumns(kind="classification", inputs=texts, target=target)


def _for_causal(table: Table, options: HuggingFaceOptions) -> TextColumns:
    given = options.model_dump() | {"text": options.text and options.text[0]}
    named = [kind for kind, roles in _CAUSAL_COLUMNS.items() if any(given[role] for role in roles)]
    kinds = named or [kind for kind, roles in _CAUSAL_COLUMNS.items() if _has_columns(table.names, roles)]
    if len(kinds) != 1:
        raise InputError(
            f"It is not clear what to learn from. {_list_columns(table)} Name the columns in task.options: text, "
            "or prompt and completion, or messages. For classification, set data.target.",
            key="task.options",
        )
    labels = [name for wanted in ("label", "labels") for name in matching(wanted, table.names)]
    if kinds == ["text"] and options.objective == "auto" and (labels or len(options.text) > 1):
        raise InputError(
            f"These rows look meant for classification. {_list_columns(table)} Set data.target to the column of "
            "classes, or task.options.objective to causal to learn the text itself.",
            key="data.target",
        )
    if len(options.text) > 1:
        message = "task.options.text: a causal model learns one text. For two, set prompt and completion."
        raise InputError(message, key="task.options.text")
    first, *second = (table.find(given[role] or role, f"task.options.{role}") for role in _CAUSAL_COLUMNS[kinds[0]])
    return TextColumns(kind=kinds[0], inputs=[first], target=second[0] if second else None)


def _has_columns(names: list[str], wanted: tuple[str, ...]) -> bool:
    return all(matching(name, names) for name in wanted)


def _list_columns(table: Table) -> str:
    return f"{table.paths[0]} has the columns {', '.join(repr(name[:60]) for name in table.names[:12])}."


def _describe_objective(columns: TextColumns) -> str:
    inputs, target = " and ".join(map(repr, columns.inputs)), repr(columns.target)
    causal = "Causal language modelling:"
    return {
        "classification": f"Classification: {target} is predicted from {inputs}.",
        "text": f"{causal} all of {inputs} is scored, with an end-of-text token.",
        "completion": f"{causal} {inputs} is masked, and {target} is scored with an end-of-text token.",
        "chat": f"{causal} of the chats in {inputs}, only the assistant's turns are scored.",
    }[columns.kind]


def _agree_on_padding(tokenizer: Any, config: Any, name: str) -> None:
    """Give the tokenizer and the config one padding token, by which a decoder finds a row's last token."""
    size = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    padding = next((token for token in candidates if token is not None and token < size), None)
    if padding is None:
        raise model_error(f"the tokenizer of {name} has no token to pad with. Give it a pad_token.")
    tokenizer.pad_token_id = config.get_text_config().pad_token_id = padding
    config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"


def _classes_of_head(config: Any) -> list[str]:
    """The classes of a checkpoint that is a classifier. Empty for any other."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return []
    return [str(config.id2label[number]) for number in sorted(config.id2label)]


def _check_classes(name: str, classes: list[str], rows: int, *, is_asked_for: bool) -> None:
    if len(classes) < 2:
        raise InputError(f"{name!r} is {classes[0]} in every row, so there is nothing to learn.", key="data.target")
    has_fractions = any(label.lstrip("-").replace(".", "", 1).isdecimal() and float(label) % 1 for label in classes)
    if not is_asked_for and (has_fractions or len(classes) > max(_FEW_CLASSES, rows // 2)):
        raise InputError(
            f"{name!r} has {len(classes):,} different values in {rows:,} rows, such as {classes[1][:60]!r}, which do "
            "not look like classes. If they are, set task.options.objective to classification. To learn to write "
            "them, name the column in task.options.completion instead. There is no regression.",
            key="data.target",
        )
