"""`task.options` of the built-in images task."""

from orchestrator.config.fields import Section


class ImagesOptions(Section):
    pass
