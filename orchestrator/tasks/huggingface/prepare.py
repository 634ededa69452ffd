"""Reading and checking the base model and the data once, before training starts.

What the plan says of the model and the data.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import locations_of, shares_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.builtin import Findings, case_variants
from orchestrator.tasks.huggingface.data import (
    Rows,
    Source,
    Split,
    Summary,
    check_classes,
    classes_of_head,
    deal_rows,
    in_order,
    places,
)
from orchestrator.tasks.huggingface.encoding import Encoder, choose_columns, choose_reading, expected_names
from orchestrator.tasks.huggingface.model import DENSE_MODEL_TYPES, auto_class, count_parameters
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import KEY, Base, Columns, Fitted, Reading
from orchestrator.tasks.pretrained import as_files


def tell_of_objective(columns: Columns, findings: Findings) -> None:
    inputs, target = " and ".join(map(repr, columns.inputs)), repr(columns.target)
    causal = "Causal language modelling:"
    sentences = {
        "classification": f"Classification: {target} is predicted from {inputs}.",
        "text": f"{causal} all of {inputs} is scored, with an end-of-text token.",
        "completion": f"{causal} {inputs} is masked, and {target} is scored with an end-of-text token.",
        "chat": f"{causal} of the chats in {inputs}, only the assistant's turns are scored.",
    }
    findings.description.append(sentences[columns.kind])


def tell_of_rows(split: str, source: Source, rows: Rows, size: int, reading: Reading, findings: Findings) -> None:
    summary, classifies = rows.summary, reading.columns.kind == "classification"
    files = source.files[0].path if len(source.files) == 1 else f"{len(source.files):,} files"
    is_sample = size > summary.rows
    among = f"{'the first ' * is_sample}{summary.rows:,} rows"
    scored = "" if classifies else f", of which {summary.scored:,} are scored"
    parts = [
        f"data.{split} has {'about ' * is_sample}{size:,} rows in {files}",
        f"{among if is_sample else 'they'} have {summary.tokens:,} tokens{scored}",
        f"the longest has {summary.longest:,}, and {summary.cut:,} are cut at {reading.max_length:,}",
        *summary.notes,
        *([f"files such as {source.passed_over[0]} are left out"] if source.passed_over else []),
    ]
    findings.description.append("; ".join(parts) + ".")
    if summary.cut > summary.rows / 10:
        findings.warnings.append(
            f"In data.{split}, {summary.cut:,} of {among} lose their end at {reading.max_length:,} tokens "
            "(task.options.max_length)."
        )
    if summary.blank:
        lack = "no text" if classifies else f"nothing to learn, as {why_blank(reading)}"
        findings.warnings.append(
            f"In data.{split}, {summary.blank:,} of {among} have {lack}. The first is {summary.first_blank}."
        )


def why_blank(reading: Reading) -> str:
    if reading.columns.kind == "text":
        return "the text is empty"
    cause = 'no turn has the role "assistant"' if reading.columns.kind == "chat" else "the completion is empty"
    return f"{cause} or what comes before it fills all {reading.max_length:,} tokens (task.options.max_length)"


def tell_of_classes(classes: list[str], rows: Rows, head: str, findings: Findings, *, is_sample: bool) -> None:
    positive = f" F1 and AUROC take {classes[1]} as positive." if len(classes) == 2 else ""
    where = " in the first rows" * is_sample
    findings.description.append(f"Classes{where} ({len(classes):,}): {abbreviated_list(classes, 10)}.{positive} {head}")
    if alike := case_variants(classes):
        findings.warnings.append(f"Classes that differ only in letter case are kept apart: {abbreviated_list(alike)}.")
    lone = [rows.summary.labels[code] for code in np.flatnonzero(np.bincount(rows.codes) == 1)]
    if lone and not is_sample:
        findings.warnings.append(f"These classes have one row, and may be typing errors: {abbreviated_list(lone)}.")


def tell_of_model(
    options: HuggingFaceOptions, revision: str | None, counts: tuple[int, int], findings: Findings
) -> None:
    method = {"full": "Full fine-tuning", "head": "Training the head alone"}.get(options.method)
    if lora := options.lora:
        method = f"LoRA of rank {lora.rank} on {', '.join(lora.modules) or 'every linear layer below the head'}"
    commit = f" at commit {revision[:12]}" if revision else ""
    findings.description.append(
        f"The model is {options.model}{commit}. {method} changes {counts[0]:,} of {counts[1]:,} parameters."
    )


def fit(
    data: DataConfig, options: HuggingFaceOptions, seed: int, origin: Fitted | None, *, estimate: bool
) -> tuple[Fitted, dict[str, Split]]:
    expected, findings = expected_names(options, data.target), Findings()
    sources = {split: Source(location, data, expected) for split, location in locations_of(data).items()}
    columns = choose_columns(next(sources["train"].pieces()), options, data.target)
    classifies = columns.kind == "classification"
    base = Base.pinned(options.model, options.revision)
    config = base.config()
    auto_class(config, classifies=classifies)  # refuses a wrong model before the data is tokenized
    encoder = Encoder(choose_reading(base, config, columns, options, origin))

    tell_of_objective(columns, findings)
    rows, sizes = {}, {}
    for split, source in sources.items():
        rows[split], sizes[split] = source.sample(encoder) if estimate else _whole(source.rows(encoder))
        _check_rows(split, rows[split].summary, encoder.reading, config, is_whole=sizes[split] == len(rows[split].ends))
        tell_of_rows(split, source, rows[split], sizes[split], encoder.reading, findings)
        if split != "train" and (shared := {*map(str, source.files)} & {*map(str, sources["train"].files)}):
            findings.warnings.append(
                f"data.{split} is not held out: data.train also has {abbreviated_list(sorted(shared))}."
            )
    is_sample = sizes["train"] > rows["train"].summary.rows

    classes: list[str] = []
    resets_head = False
    if classifies:
        # A sample may lack classes that the other splits have.
        labels = [label for split in (rows if is_sample else ["train"]) for label in rows[split].summary.labels]
        classes, resets_head = _choose_classes(labels, rows["train"], config, origin, findings, is_sample=is_sample)
        if not is_sample:
            check_classes(str(columns.target), classes, sizes["train"], is_asked_for=options.objective != "auto")
        config.id2label, config.label2id = dict(enumerate(classes)), {name: n for n, name in enumerate(classes)}
        config.problem_type = "single_label_classification" if len(classes) > 1 else None
    tell_of_model(options, base.revision, count_parameters(config, options, classifies=classifies), findings)

    splits = {
        split: replace(source.split(rows[split], classes, columns.target), chosen=range(sizes[split]))
        for split, source in sources.items()
    }
    splits |= _in_proportion(splits["train"], data) if is_sample else deal_rows(splits["train"], data, seed)
    if not estimate:
        base.fetch_weights()
    fitted = Fitted(
        reading=encoder.reading,
        revision=base.revision,
        config=as_files(config),
        generation={} if classifies else base.generation(),
        classes=classes,
        resets_head=resets_head,
        uses_all_parameters=config.model_type in DENSE_MODEL_TYPES and not getattr(config, "add_cross_attention", 0),
        checksums={split: found.summary.checksum for split, found in rows.items()},
        description=findings.description,
        warnings=findings.warnings,
    )
    return fitted, splits


def check_tokens(summary: Summary, config: Any) -> None:
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and summary.largest_token >= size:
        raise InputError(
            f"{KEY}: the tokenizer gives the token {summary.largest_token:,}, but the model has only {size:,} "
            "embeddings. If tokens were added, call resize_token_embeddings and save the model again.",
            key=KEY,
        )


def _whole(rows: Rows) -> tuple[Rows, int]:
    return rows, rows.summary.rows


def _check_rows(split: str, summary: Summary, reading: Reading, config: Any, *, is_whole: bool) -> None:
    check_tokens(summary, config)
    if is_whole and summary.blank == summary.rows:
        why = "the text is empty" if reading.columns.kind == "classification" else why_blank(reading)
        raise InputError(f"No row of data.{split} has anything to learn: in each, {why}.", key=f"data.{split}")


def _choose_classes(
    labels: list[str], rows: Rows, config: Any, origin: Fitted | None, findings: Findings, *, is_sample: bool
) -> tuple[list[str], bool]:
    """Keep the classes of a trained head that knows every label. Also return whether the base's head is of others."""
    of_base = classes_of_head(config)
    owner, known = ("task.init_from", origin.classes) if origin and origin.classes else ("the checkpoint", of_base)
    if (places(labels, known) >= 0).all():
        classes, head = known, f"They are those of {owner}, whose head is kept."
    else:
        classes = in_order(labels)
        head = (
            f"Those of {owner} are {abbreviated_list(known)}, so the head's last layer is new."
            if known
            else "The head is new."
        )
        if origin and len(origin.classes) == len(classes):
            head = f"The head starts from that of {owner}."
            findings.warnings.append(f"The head of {owner} fits, but learnt other classes: {abbreviated_list(known)}.")
    tell_of_classes(classes, rows, head, findings, is_sample=is_sample)
    return classes, bool(of_base) and classes != of_base


def _in_proportion(sample: Split, data: DataConfig) -> dict[str, Split]:
    sizes = {split: max(1, round(share * len(sample))) for split, share in shares_of(data).items()}
    sizes["train"] = len(sample) - sum(sizes.values())
    return {split: replace(sample, chosen=range(size)) for split, size in sizes.items()}
