"""Getting a model ready to train: earlier weights, frozen parts, and parts that stay in evaluation mode."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import nn

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list, counted
from orchestrator.store.weights import Weights, aliases
from orchestrator.tasks.casting import WRAPPERS, is_named

Shapes = Mapping[str, tuple[int, ...]]


def matching_weights(model: nn.Module, weights: Weights, path: str) -> tuple[Weights, list[str]]:
    """A file's weights that fit the model by name and shape, under the model's keys, and notes on the rest."""
    own, tied, stored = _shapes(model.state_dict()), aliases(model), _shapes(weights)
    pairs, renaming = _best_pairs(own, stored)
    fitting = {key: source for key, source in pairs.items() if own[key] == stored[source]}
    if not fitting:
        advice = " This is a GPT-2. To train another architecture, name it in the huggingface task."
        raise InputError(
            f"task.init_from: nothing in {path} fits the model by name and shape. "
            f"The file has {abbreviated_list(stored)}; the model has {abbreviated_list(own)}."
            + (advice if "transformer.wte.weight" in own else ""),
            key="task.init_from",
        )
    if any(".lora_" in key for key in stored.keys() - fitting.values()):
        raise InputError(
            f"task.init_from: {path} has LoRA adapters that this model has no place for, so all that they learnt "
            "would be lost. Merge them with the export command, and start from that folder.",
            key="task.init_from",
        )

    distinct = [key for key in own if key not in tied]
    loaded, named = ({tied.get(key, key) for key in keys} for keys in (fitting, pairs))
    rest = {
        "Of another shape there, so left as built": [
            f"{key} ({list(stored[source])} there, {list(own[key])} here)"
            for key, source in pairs.items()
            if key not in fitting
        ],
        "Not in that file, so left as built": [key for key in distinct if key not in named],
        "Not in this model, so ignored": sorted(stored.keys() - pairs.values()),
    }
    summary = (
        f"Starting from {path}: {len(loaded):,} of the model's {counted(len(distinct), 'tensor')} loaded{renaming}."
    )
    notes = [f"  {label} ({len(keys):,}): {abbreviated_list(keys)}" for label, keys in rest.items() if keys]
    return {key: weights[name] for key, name in fitting.items()}, [summary, *notes]


def _shapes(state: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}


def _best_pairs(own: Shapes, stored: Shapes) -> tuple[dict[str, str], str]:
    """Map our keys to the stored ones. Either model may be a part of the other, as a backbone is."""
    ours, theirs = ({WRAPPERS.sub("", key): key for key in keys} for keys in (own, stored))

    def paired(added: str, removed: str) -> dict[str, str]:
        renamed = {added + name.removeprefix(removed): key for name, key in theirs.items() if name.startswith(removed)}
        return {key: renamed[name] for name, key in ours.items() if name in renamed}

    choices = [(paired("", ""), "")]
    choices += [(paired(f"{part}.", ""), f", into its part {part}") for part in _outermost(ours)]
    choices += [(paired("", f"{part}."), f", from that model's part {part}") for part in _outermost(theirs)]
    return max(choices, key=lambda choice: sum(own[key] == stored[source] for key, source in choice[0].items()))


def _outermost(names: Iterable[str]) -> list[str]:
    # A numbered layer is no model of its own.
    return [part for part in dict.fromkeys(name.partition(".")[0] for name in names) if not part.isdecimal()]


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Freeze the parameters that a pattern names, itself or by a module above it, and return a note on it."""
    if not patterns:
        return []
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [name for name in parameters if is_named(name, pattern)]
        if not names:
            message = f"task.freeze: {pattern!r} matches no parameter. The model has {abbreviated_list(parameters)}."
            raise InputError(message, key="task.freeze")
        for name in names:
            parameters[name].requires_grad_(False)
    for name, module in model.named_modules():
        # Its running statistics would otherwise go on changing the frozen part.
        if getattr(module, "track_running_stats", False) and any(is_named(f"{name}.weight", p) for p in patterns):
            module.eval()
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if not trained:
        raise InputError("task.freeze leaves no parameter to train. Narrow it.", key="task.freeze")
    return [f"With task.freeze, {trained:,} of the model's {counted(total, 'parameter')} are trained."]


def start_training(model: nn.Module) -> list[str]:
    """Put the model in training mode, and return the outermost parts that `model()` left in evaluation mode.

    A model that is wholly in evaluation mode, as `from_pretrained` returns it, has no such parts.
    """
    _train(model, _in_eval_mode(model) if model.training else [])
    names = [name for name, module in model.named_modules() if not module.training]
    return [name for name in names if name.rpartition(".")[0] not in names]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    in_eval_mode = _in_eval_mode(model)
    model.eval()
    try:
        yield
    finally:
        _train(model, in_eval_mode)


def _in_eval_mode(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not module.training]


def _train(model: nn.Module, but: list[nn.Module]) -> None:
    model.train()
    for module in but:
        module.training = False
