"""Checking the base model and the data before training, and describing both for the plan."""

from dataclasses import replace
from typing import Any

from orchestrator.config.data import DataConfig
from orchestrator.data.mixture import Mixture
from orchestrator.data.splits import source_name_of, split_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list, counted
from orchestrator.tasks.builtin import Findings
from orchestrator.tasks.huggingface import classes as classifier
from orchestrator.tasks.huggingface.adapters import adapts_experts
from orchestrator.tasks.huggingface.chat import ALPACA_TEMPLATE, choose_template
from orchestrator.tasks.huggingface.checkpoint import BaseCheckpoint
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.experts import ROUTER_KEY, expert_parameters, has_router_loss, router_coefficient
from orchestrator.tasks.huggingface.forms import describe_form, unread_columns, unread_warnings
from orchestrator.tasks.huggingface.locations import Location, find_locations, objective_of
from orchestrator.tasks.huggingface.model import DENSE_MODEL_TYPES, ModelBuilder, auto_class, reference_of
from orchestrator.tasks.huggingface.rows import RowStats, TokenizedRows, divide_training_rows
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import EncoderSettings, Form, HuggingFaceState, context_length, model_error
from orchestrator.tasks.huggingface.vocabulary import check_tokens, fit_vocabulary
from orchestrator.tasks.pretrained import as_files

_AUTO_MAX_LENGTH = 2048  # one stray row as long as a modern context would run out of memory hours into a run
_LENGTH_KEY = "task.options.max_length"


class TextPreparation:
    """One reading of the data and the base model for a new run, which gathers the plan's description and warnings."""

    def __init__(self, data: DataConfig, options: HuggingFaceOptions, origin: HuggingFaceState | None) -> None:
        self._data, self._options, self._origin, self._findings = data, options, origin, Findings()
        self._base = BaseCheckpoint.pinned(options)
        self._config = self._base.config(options.config)
        objective = options.objective
        if objective == "auto":
            objective = "classification" if data.target else "seq2seq" if self._config.is_encoder_decoder else "auto"
        self._locations = find_locations(data, options, objective)
        self._objective = objective_of(self._locations, objective)
        self._trained = {key: one for key, one in self._locations.items() if split_of(key) == "train"}
        # Both refuse before the data is tokenized.
        auto_class(self._config, self._objective)
        self._check_options_apply()
        self._tokenizer = self._base.tokenizer(options.tokenizer)
        self._new_tokens = fit_vocabulary(self._tokenizer, self._config, options)
        forms = [one.form for one in self._trained.values()]
        self._main_form = next((form for form in forms if form.is_chat), forms[0])
        self._settings = self._encoder_settings()
        self._stored_tokenizer = self._settings.load_tokenizer()  # as the workers will have it

    def run(self, seed: int, *, estimate: bool) -> tuple[HuggingFaceState, dict[str, Any]]:
        """Tokenize and check the data. Return the state to store, and the splits."""
        config, base, options, findings = self._config, self._base, self._options, self._findings
        rows, sizes = {}, {}
        for key, location in self._locations.items():
            rows[key], sizes[key] = self._tokenize(key, location, estimate=estimate)
        base_classes, classes = [], []
        if self._objective == "classification":
            base_classes = classifier.classes_of_head(config) if options.pretrained else []
            is_sample = any(sizes[key] > rows[key].summary.rows for key in self._trained)
            classes = self._choose_classes(rows, base_classes, is_sample=is_sample)
        wholes = {
            key: replace(one.source.split(rows[key], classes, one.form.columns.target), chosen=range(sizes[key]))
            for key, one in self._locations.items()
        }
        splits = divide_training_rows({key: wholes.pop(key) for key in self._trained}, self._data, seed) | wholes
        if isinstance(splits["train"], Mixture):
            findings.description.append(splits["train"].describe())
        self._describe_model()
        if options.pretrained and not estimate:
            base.fetch_weights()
        has_own_generation = self._objective != "classification" and (options.pretrained or not options.tokenizer)
        state = HuggingFaceState(
            reading=self._settings,
            revision=base.revision,
            config=as_files(config),
            generation=base.generation() if has_own_generation else {},
            classes=classes,
            resets_head=bool(base_classes) and classes != base_classes,
            uses_all_parameters=config.model_type in DENSE_MODEL_TYPES
            and not getattr(config, "add_cross_attention", False),
            checksums={key: found.summary.checksum for key, found in rows.items()},
            conventions=self._main_form.conventions,
            forms={} if "train" in self._locations else {key: one.form for key, one in self._locations.items()},
            new_tokens=self._new_tokens,
            description=findings.description,
            warnings=findings.warnings,
        )
        return state, splits

    def _check_options_apply(self) -> None:
        """Refuse an option that this objective or these rows would leave without effect."""
        options, objective, forms = self._options, self._objective, [one.form for one in self._locations.values()]
        kinds, has_chats = {form.columns.kind for form in forms}, any(form.is_chat for form in forms)
        for_chats = has_chats, "chats, which these rows are not (see as_chat)"
        purposes = {
            "packing": (objective in ("causal", "preference"), "the causal and preference objectives"),
            "beta": (objective == "preference", "the preference objective"),
            "router_loss": (objective == "causal", "the causal objective"),
            "prefix": (objective == "seq2seq" and kinds != {"tokens"}, "the texts of the seq2seq objective"),
            "concatenate": ("documents" in kinds, "a causal model's rows of plain text"),
            "as_chat": (has_chats, "a causal model's prompts and answers"),
            **dict.fromkeys(("chat_template", "roles", "message_fields"), for_chats),
        }
        given = options.model_dump(exclude_defaults=True)
        for name, (applies, purpose) in purposes.items():
            if given.get(name) and not applies:
                raise InputError(f"task.options.{name} is for {purpose}. Remove it.", key=f"task.options.{name}")
        if objective == "preference" and options.lora and options.lora.dropout:
            key = "task.options.lora.dropout"
            raise InputError(
                f"{key}: DPO runs without dropout, which would add noise to its rewards. Remove it.", key=key
            )

    def _encoder_settings(self) -> EncoderSettings:
        """Settle the tokenizer, its padding and template, and the maximum length."""
        options, origin, name, tokenizer = self._options, self._origin, self._base.name, self._tokenizer
        columns, forms = self._main_form.columns, [one.form for one in self._locations.values()]
        if origin and origin.reading.load_tokenizer().get_vocab() != tokenizer.get_vocab():
            problem = f"task.init_from was trained with another vocabulary than {name} has"
            raise InputError(f"{problem}. Set task.options.model as in that run.", key="task.init_from")
        if self._objective == "classification":
            classifier.agree_on_padding(tokenizer, self._config, name)
        elif tokenizer.eos_token_id is None and not all(form.is_chat for form in forms):
            problem = f"the tokenizer of {name} has no end-of-text token to end a row with."
            raise model_error(f"{problem} Give one in task.options.eos_token.")

        context = context_length(self._config, tokenizer, self._objective)
        length = options.max_length
        if length == "auto":  # T5 takes any length, and only its tokenizer says which it was trained on
            length = min(context, _AUTO_MAX_LENGTH, *[tokenizer.model_max_length] * (self._objective == "seq2seq"))
        is_pair = self._objective == "classification" and len(columns.inputs) > 1
        minimum = tokenizer.num_special_tokens_to_add(pair=is_pair) + 2
        if not minimum <= length <= context:
            raise InputError(f"{_LENGTH_KEY} must lie between {minimum} and {context:,} for {name}.", key=_LENGTH_KEY)
        return EncoderSettings(
            objective=self._objective,
            columns=columns,
            tokenizer=as_files(tokenizer),
            max_length=length,
            chat_template=self._template([form for form in forms if form.is_chat]),
            ignore=options.ignore,
            message_fields=options.message_fields.renamed,
            roles=options.roles,
            prefix=options.prefix or "",
        )

    def _template(self, chats: list[Form]) -> str | None:
        if not chats:
            return None
        if not self._main_form.is_chat:
            raise InputError(
                "The held-out rows are chats, and no source of data.train is. Give rows like theirs.",
                key="data.validation",
            )
        given = self._options.chat_template or (self._origin.reading.chat_template if self._origin else None)
        if not (given or self._tokenizer.chat_template) and all(form.columns.kind == "instruction" for form in chats):
            self._findings.description.append("The model has no chat template, so rows get Alpaca's ### headings.")
            return ALPACA_TEMPLATE
        return choose_template(self._tokenizer, given, self._base.name)

    def _tokenize(self, key: str, location: Location, *, estimate: bool) -> tuple[TokenizedRows, int]:
        """Return a location's checked rows, which with `estimate` may be only the first, and their number."""
        source, split, form = location.source, split_of(key), location.form
        title = f"data.{split}" if key == split else f"data.train's {source_name_of(key)}"
        if "train" not in self._locations or key == "train":
            self._describe_form(location, "" if key == "train" else f"In {title}: ")
        encoder = Encoder(self._settings.for_form(form), self._stored_tokenizer)
        rows, estimated = source.sample(encoder) if estimate else (source.rows(encoder), None)
        size = estimated or rows.summary.rows
        check_tokens(rows.summary, self._config)
        if rows.summary.blank == size:
            message = f"No row of {title} has anything to learn: in each, {self._why_blank(form)}."
            raise InputError(message, key=f"data.{split}")
        self._describe_rows(title, location, rows.summary, size)
        if encoder.opening and rows.tokens[:2].tolist() == encoder.opening * 2 and form.columns.kind != "tokens":
            twice = f"The first row of {title} starts with {encoder.tokenizer.decode(encoder.opening)} twice"
            self._findings.warnings.append(f"{twice}, since the tokenizer adds one. Remove it from the texts.")
        trained = {str(file) for one in self._trained.values() for file in one.source.files}
        if split != "train" and (shared := trained.intersection(map(str, source.files))):
            self._findings.warnings.append(
                f"{title} is not held out: data.train also has {abbreviated_list(sorted(shared))}."
            )
        return rows, size

    def _choose_classes(self, rows: dict[str, TokenizedRows], base_classes: list[str], *, is_sample: bool) -> list[str]:
        trained, earlier = [rows[key] for key in self._trained], self._origin.classes if self._origin else []
        # A sample may lack classes that the other splits have.
        labels = [label for one in (rows.values() if is_sample else trained) for label in one.summary.labels]
        classes = classifier.choose_classes(labels, earlier, base_classes, self._findings, is_sample=is_sample)
        if not is_sample:
            name, is_asked_for = str(self._main_form.columns.target), self._options.objective != "auto"
            classifier.check_classes(name, classes, trained, self._findings, is_asked_for=is_asked_for)
        classifier.set_classes(self._config, classes)
        return classes

    def _describe_form(self, location: Location, lead: str) -> None:
        columns, is_chat, ignored = location.form.columns, location.form.is_chat, self._options.ignore
        sentences = describe_form(self._objective, columns, is_chat)
        unread = unread_columns(location.names, columns, is_chat, ignored)
        if columns.kind in ("completion", "preference") and not is_chat and self._tokenizer.chat_template:
            sentences += " The model's chat template is not used, unless task.options.as_chat is set."
        self._findings.description.append(
            lead + sentences + (f" Not read: {abbreviated_list(list(map(repr, unread)))}." if unread else "")
        )
        if self._objective != "classification":
            self._findings.warnings += unread_warnings(location.source.location, unread, ignored)

    def _describe_rows(self, title: str, location: Location, summary: RowStats, size: int) -> None:
        source, max_length, is_sample = location.source, self._settings.max_length, size > summary.rows
        files = source.files[0].path if len(source.files) == 1 else f"{len(source.files):,} files"
        about, among = ("about ", f"the first {summary.rows:,} rows") if is_sample else ("", f"{summary.rows:,} rows")
        scored = "" if self._objective == "classification" else f", of which {summary.scored:,} are scored"
        lost_fraction, kind = summary.lost / (summary.tokens + summary.lost), location.form.columns.kind
        lost = f"{summary.lost:,} tokens ({lost_fraction:.1%})"
        cut = f"{summary.cut:,} are cut at {max_length:,}" + (f", which loses {lost}" if summary.cut else "")
        parts = [
            f"{title} has {about}{size:,} rows in {files}",
            f"{among if is_sample else 'they'} have {summary.tokens:,} tokens{scored}",
            f"the longest has {summary.longest:,}" + ("" if kind == "documents" else f", and {cut}"),
            *summary.notes,
            *([f"files such as {source.passed_over[0]} are left out"] if source.passed_over else []),
        ]
        self._findings.description.append("; ".join(parts) + ".")
        self._findings.warnings += summary.warnings
        if summary.cut > summary.rows / 10 or lost_fraction > 0.05:
            way = " task.options.concatenate would keep them." if kind == "text" else ""
            self._findings.warnings.append(
                f"In {title}, {summary.cut:,} of {among} lose their end at {max_length:,} tokens ({_LENGTH_KEY}): "
                f"{lost} in all.{way}"
            )
        if summary.blank:
            lack = "no text" if kind == "classification" else f"nothing to learn, as {self._why_blank(location.form)}"
            self._findings.warnings.append(
                f"In {title}, {summary.blank:,} of {among} have {lack}. The first is {summary.first_blank}."
            )

    def _why_blank(self, form: Form) -> str:
        if form.columns.kind in ("text", "classification"):
            return "the text is empty"
        cause = 'no turn has the role "assistant" and a weight above 0,' if form.is_chat else "the completion is empty"
        cause = "no token is scored" if form.columns.kind == "tokens" else cause
        return f"{cause} or what comes before it fills all {self._settings.max_length:,} tokens ({_LENGTH_KEY})"

    def _describe_model(self) -> None:
        options, revision, findings = self._options, self._base.revision, self._findings
        model = ModelBuilder(self._config, options, self._objective, self._new_tokens).shapes()
        trained = sum(one.numel() for one in model.parameters() if one.requires_grad)
        total = sum(one.numel() for one in reference_of(model).parameters())
        method = {"full": "Full fine-tuning", "head": "Training the head alone"}.get(options.method)
        if not options.pretrained:
            method = "Training from random weights"
        if lora := options.lora:
            method = f"LoRA of rank {lora.rank} on {', '.join(lora.modules) or 'every linear layer below the head'}"
            method += " and on the experts" * lora.experts + ", over 4-bit weights," * bool(options.quantize)
        if self._new_tokens:
            added = counted(len(self._new_tokens.ids), "new token")
            findings.description.append(f"The vocabulary has {added}, so the embeddings train.")
        if self._objective == "preference":
            how = "the model with its adapters off" if reference_of(model) is model else "a frozen copy of the model"
            findings.description.append(f"The reference is {how}, and dropout is off.")
        self._describe_experts(model)
        name = f"{options.model} at commit {revision[:12]}" if revision else options.model
        findings.description.append(f"The model is {name}. {method} changes {trained:,} of {total:,} parameters.")

    def _describe_experts(self, model: Any) -> None:
        options, findings = self._options, self._findings
        if coefficient := router_coefficient(self._config, options.router_loss):
            findings.description.append(
                f"The training loss has {coefficient:g} times the routers' load-balancing loss."
            )
        elif (
            options.router_loss is None
            and options.method == "full"
            and self._objective == "causal"
            and has_router_loss(self._config)
        ):
            findings.warnings.append(
                "The routers train without a load-balancing loss, so a few experts may get all tokens. "
                f"Set {ROUTER_KEY} to auto, or to 0."
            )
        has_adapted_experts = any(map(adapts_experts, model.modules()))
        if options.lora and expert_parameters(model) and not has_adapted_experts and not options.lora.modules:
            findings.warnings.append(
                "LoRA adapts no expert, though they hold most weights. "
                "Set task.options.lora.experts, or name the modules."
            )
