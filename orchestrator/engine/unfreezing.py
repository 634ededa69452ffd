"""Which parameters train: those that `task.freeze` leaves, and those that `task.unfreeze` or the task frees later."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import World
from orchestrator.engine.model_init import freeze
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.planning.schedule import unfreezing_steps
from orchestrator.store.records import Plan
from orchestrator.tasks.casting import is_named


@contextmanager
def requiring_grad(parameters: Iterable[Tensor], requires_grad: bool = True) -> Iterator[None]:
    changed = [parameter for parameter in parameters if parameter.requires_grad != requires_grad]
    for parameter in changed:
        parameter.requires_grad_(requires_grad)
    yield
    for parameter in changed:
        parameter.requires_grad_(not requires_grad)


class FrozenParts:
    """Applies `task.freeze`, and undoes it as `task.unfreeze` says."""

    def __init__(self, model: nn.Module, config: Config, plan: Plan) -> None:
        parameters = {name: p for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        layers = {f"{name}.weight": layer for name, layer in model.named_modules() if layer.training}
        self.notes = freeze(model, config.task.freeze)
        frozen: dict[str, Any] = {name: p for name, p in parameters.items() if not p.requires_grad}
        resting = {name: layer for name, layer in layers.items() if not layer.training}
        self._waiting: list[tuple[int, list[Tensor], list[nn.Module]]] = []
        for step, entry in zip(unfreezing_steps(config, plan), config.task.unfreeze, strict=True):
            for pattern in entry.parts:
                if not (named := [one for name, one in frozen.items() if is_named(name, pattern)]):
                    message = f"task.unfreeze: {pattern!r} matches nothing frozen. That is {abbreviated_list(frozen)}."
                    raise InputError(message, key="task.unfreeze")
                self._waiting.append((step, named, [one for name, one in resting.items() if is_named(name, pattern)]))
        self._waiting.sort(key=lambda entry: entry[0])

    @property
    def to_be_unfrozen(self) -> list[Tensor]:
        return [parameter for _, parameters, _ in self._waiting for parameter in parameters]

    @property
    def layers_to_be_unfrozen(self) -> list[nn.Module]:
        return [layer for _, _, layers in self._waiting for layer in layers]

    def pass_over(self, step: int) -> None:
        """Forget what was due by a checkpoint's step, since that says which parameters train."""
        self._waiting = [entry for entry in self._waiting if entry[0] > step]

    def unfreeze(self, after_step: float) -> bool:
        """Unfreeze the parts that are due after this step, and return whether there were any."""
        if not (self._waiting and self._waiting[0][0] <= after_step):
            return False
        _, parameters, layers = self._waiting.pop(0)
        for parameter in parameters:
            parameter.requires_grad_(True)
        for layer in layers:
            layer.train()
        self.unfreeze(after_step)
        return True


class TrainedParameters:
    """The parameters that train or have trained, and what a checkpoint needs to know of which do."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._unfrozen = model, list[str]()
        self._at_first = self._switches()
        self._sort()

    def _sort(self) -> None:
        at_first, parameters = set(self._at_first["frozen"]) - set(self._unfrozen), dict(self._model.named_parameters())
        self.named = {name: parameter for name, parameter in parameters.items() if name not in at_first}
        self._never_trained = {name: parameter for name, parameter in parameters.items() if name in at_first}

    def newly_unfrozen(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._never_trained.items() if parameter.requires_grad}

    def unfrozen_anywhere(self, world: World) -> dict[str, nn.Parameter]:
        """Unfreeze on every rank what any has, as `metrics` may on rank 0."""
        names = set().union(*world.all_gather_object([*self.newly_unfrozen()])) if self._never_trained else set()
        for name in names:
            self._never_trained[name].requires_grad_(True)
        return self.newly_unfrozen()

    def add(self, names: Iterable[str]) -> None:
        self._unfrozen += names
        self._sort()

    def check_none_is_new(self) -> None:
        """Refuse a parameter that was unfrozen within a step, or added to the model."""
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and name not in self.named:
                raise InputError(
                    f"{name} was unfrozen during training, where workers cannot share its gradient. Build it in "
                    "model(), and unfreeze it in after_step or a callback."
                )

    def check_none_is_narrow(self) -> None:
        if narrow := [name for name, one in self.named.items() if one.is_floating_point() and one.itemsize < 4]:
            raise InputError(
                f"training.frozen_dtype holds {abbreviated_list(narrow, 3)} in 16 bits, too few to train, and the task "
                "has unfrozen that. Use task.freeze and task.unfreeze for it, or set this to null.",
                key="training.frozen_dtype",
            )

    def state_dict(self) -> dict[str, list[str]]:
        """Which parameters are frozen and which modules are in evaluation mode. Empty while all is as it was built."""
        now = self._switches()
        return now | {"unfrozen": list(self._unfrozen)} if self._unfrozen or now != self._at_first else {}

    def load_state_dict(self, state: dict[str, list[str]]) -> dict[str, nn.Parameter]:
        """Freeze and unfreeze as it says. Return the parameters for `add`, in the order in which they joined."""
        frozen, in_eval_mode = set(state["frozen"]), set(state["in_eval_mode"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, module in self._model.named_modules():
            module.training = name not in in_eval_mode
        return {name: self._never_trained[name] for name in state["unfrozen"] if name in self._never_trained}

    def _switches(self) -> dict[str, list[str]]:
        return {
            "frozen": [name for name, parameter in self._model.named_parameters() if not parameter.requires_grad],
            "in_eval_mode": [name for name, module in self._model.named_modules() if not module.training],
        }
