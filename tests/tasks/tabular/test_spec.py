import pytest
from pydantic import ValidationError

from orchestrator.config.data import DataConfig
from orchestrator.tasks.tabular.spec import TabularOptions


@pytest.mark.parametrize(
    ("section", "key", "typed", "meant"),
    [
        (DataConfig, "validation", "7 %", 0.07),
        (DataConfig, "validation", "0,2", 0.2),
        (DataConfig, "validation", 0, None),
        (DataConfig, "validation", "2024", "2024"),
        (DataConfig, "validation", "100%", ValidationError),
        (DataConfig, "validation", 20, ValidationError),
        (DataConfig, "test", 0.8, ValidationError),
        (DataConfig, "delimiter", ";", "semicolon"),
        (DataConfig, "delimiter", "\t", "tab"),
        (DataConfig, "delimiter", r"\t", "tab"),
        (DataConfig, "encoding", "ansi-ish", ValidationError),
        (DataConfig, "encoding", "hex", ValidationError),
        (DataConfig, "missing", [-999, "?"], ["-999", "?"]),
        (DataConfig, "missing", ["", None, "NA"], ["null", "NA"]),
        (TabularOptions, "hidden_sizes", 64, [64]),
        (TabularOptions, "ignore", 2024, ["2024"]),
        (TabularOptions, "dropout", 1, ValidationError),
    ],
)
def test_a_setting_is_read_as_it_was_meant_or_refused(section, key, typed, meant):
    if meant is ValidationError:
        with pytest.raises(ValidationError):
            section(**{key: typed})
    else:
        settings = section(**{key: typed})
        assert getattr(settings, key) == meant
        assert section(**settings.model_dump(mode="json")) == settings
