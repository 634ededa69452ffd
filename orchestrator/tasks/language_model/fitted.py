"""An alias of `Shape` under the module name that pickled models hold."""

from orchestrator.tasks.language_model.state import Shape as Shape
