"""A classifier's classes: choosing them from the labels, and fitting the model's config to them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.tables import Labels
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.builtin import Findings, case_variants
from orchestrator.tasks.huggingface.data import class_indices
from orchestrator.tasks.huggingface.rows import TokenizedRows
from orchestrator.tasks.huggingface.state import model_error

_FEW_CLASSES = 20


def choose_classes(
    labels: list[str], earlier: list[str], of_base: list[str], findings: Findings, *, is_sample: bool
) -> list[str]:
    """Choose the classes for these labels, and add a description of them to `findings`.

    A head that knows every label keeps its own classes. `earlier` are those of the run in `task.init_from`.
    """
    owner, known = ("task.init_from", earlier) if earlier else ("the checkpoint", of_base)
    if (class_indices(labels, known) >= 0).all():
        classes, head = known, f"They are those of {owner}, whose head is kept."
    else:
        classes, head = [str(label) for label in Labels.of(pa.array(labels)).values], "The head is new."
        if len(earlier) == len(classes):
            head = f"The head starts from that of {owner}."
            findings.warnings.append(f"The head of {owner} fits, but learnt other classes: {abbreviated_list(known)}.")
        elif known:
            head = f"Those of {owner} are {abbreviated_list(known)}, so the head's last layer is new."
    positive = f" F1 and AUROC take {classes[1]} as positive." if len(classes) == 2 else ""
    where = " in the first rows" if is_sample else ""
    findings.description.append(f"Classes{where} ({len(classes):,}): {abbreviated_list(classes, 10)}.{positive} {head}")
    if alike := case_variants(classes):
        findings.warnings.append(f"Classes that differ only in letter case are kept apart: {abbreviated_list(alike)}.")
    return classes


def check_classes(
    name: str, classes: list[str], trained: Sequence[TokenizedRows], findings: Findings, *, is_asked_for: bool
) -> None:
    """Refuse a target that does not look like classes, and warn of the classes that have one row."""
    counts: Counter[str] = Counter()
    for one in trained:
        counts.update(dict(zip(one.summary.labels, np.bincount(one.codes).tolist(), strict=True)))
    if lone := [label for label, count in counts.items() if count == 1]:
        findings.warnings.append(f"These classes have one row, and may be typing errors: {abbreviated_list(lone)}.")
    if len(classes) < 2:
        raise InputError(f"{name!r} is {classes[0]} in every row, so there is nothing to learn.", key="data.target")
    has_fractions = any(label.lstrip("-").replace(".", "", 1).isdecimal() and float(label) % 1 for label in classes)
    if not is_asked_for and (has_fractions or len(classes) > max(_FEW_CLASSES, counts.total() // 2)):
        raise InputError(
            f"{name!r} has {len(classes):,} different values in {counts.total():,} rows, such as "
            f"{classes[1][:60]!r}, which do not look like classes. If they are, set task.options.objective to "
            "classification. To learn to write them, name the column in task.options.completion instead. There is no "
            "regression.",
            key="data.target",
        )


def set_classes(config: Any, classes: list[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: number for number, name in enumerate(classes)}
    config.problem_type = "single_label_classification" if len(classes) > 1 else None


def agree_on_padding(tokenizer: Any, config: Any, name: str) -> None:
    """Give the tokenizer and the config one padding token, by which a decoder finds a row's last token."""
    size = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    padding = next((token for token in candidates if token is not None and token < size), None)
    if padding is None:
        raise model_error(f"the tokenizer of {name} has no token to pad with. Give it a pad_token.")
    tokenizer.pad_token_id = config.get_text_config().pad_token_id = padding
    config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"


def classes_of_head(config: Any) -> list[str]:
    """The classes of a checkpoint that is a classifier. Empty for any other."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return []
    return [str(config.id2label[number]) for number in sorted(config.id2label)]
