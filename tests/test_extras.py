import sys

import pytest

from orchestrator import InputError
from orchestrator.installation import require


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)  # how Python marks a module that cannot be imported
    with pytest.raises(InputError, match=r"The images task needs pillow\. Run: pip install pillow$"):
        require("The images task", "torch", "PIL")
