"""`task.options` of the built-in language-model task."""

from orchestrator.config.fields import Section


class LanguageModelOptions(Section):
    pass
