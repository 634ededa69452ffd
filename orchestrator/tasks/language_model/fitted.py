"""Where pickled models look for `Shape`."""

from orchestrator.tasks.language_model.state import Shape as Shape
