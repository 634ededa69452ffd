"""Classifying images."""

from orchestrator.extras import require

require("The images task", "PIL", key="task.name")
