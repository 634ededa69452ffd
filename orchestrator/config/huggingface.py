"""`task.options` of the built-in huggingface task."""

from orchestrator.config.fields import Section


class HuggingFaceOptions(Section):
    pass
