"""What the plan says of the model and the data."""

import numpy as np

from orchestrator.config.huggingface import HuggingFaceOptions
from orchestrator.tasks.findings import Findings, case_variants
from orchestrator.tasks.huggingface.fitted import Columns, Reading
from orchestrator.tasks.huggingface.rows import Rows
from orchestrator.tasks.huggingface.source import Source
from orchestrator.words import some_of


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
    findings.description.append(f"Classes{where} ({len(classes):,}): {some_of(classes, 10)}.{positive} {head}")
    if alike := case_variants(classes):
        findings.warnings.append(f"Classes that differ only in letter case are kept apart: {some_of(alike)}.")
    lone = [rows.summary.labels[code] for code in np.flatnonzero(np.bincount(rows.codes) == 1)]
    if lone and not is_sample:
        findings.warnings.append(f"These classes have one row, and may be typing errors: {some_of(lone)}.")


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
