"""The JSON Schema that editors check a config with. It may pass a faulty config, but never fails a good one."""

import json
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from orchestrator.config.durations import Duration
from orchestrator.config.fields import Section, any_case, word
from orchestrator.config.schema import Config
from orchestrator.registry import task_options

_BOOLEAN_WORDS = any_case(["true", "false", "yes", "no", "on", "off", "y", "n", "t", "f", "0", "1"])


class _LenientGenerator(GenerateJsonSchema):
    """Widens each type to the spellings that the config reader accepts."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        # pydantic leaves its own name on a bound that follows a validator.
        names = self.ValidationsMapping.numeric
        return {names.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        pattern = r"^\s*[\d.][-+\d.,_ eE]*\s*[kKmMbBtT]?\s*$"
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": pattern}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": r"^[-+\d._eE\s]+$"}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}  # a column may be called true

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"type": ["boolean", "integer", "string"], "minimum": 0, "maximum": 1, "pattern": f"^{_BOOLEAN_WORDS}$"}

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        none = {"type": ["null", "string"], "pattern": "^[Nn]one$"}
        return self.get_flattened_anyof([self.generate_inner(schema["schema"]), none])

    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(str(dft) if isinstance(dft, Duration) else dft)

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False  # an override may give it

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def plain_text(description: str) -> str:
    """A setting's description without its links, which work only from docs/config.md."""
    return re.sub(r"\[([^][]+)\]\(\S+?\)", r"\1", description)


def json_schema() -> dict[str, Any]:
    models: list[type[Section]] = [Config, *task_options().values()]
    _, schema = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/definitions/{model}",
        schema_generator=_LenientGenerator,
    )
    definitions = schema["$defs"]
    headings = {f"#/definitions/{name}" for name in definitions if name.endswith("Config")}
    for definition in definitions.values():
        definition.pop("description", None)  # a docstring, written for those who read the code
        for name, setting in definition["properties"].items():
            setting["description"] = setting["markdownDescription"] = plain_text(setting["description"])
            if "$ref" in setting:  # beside which draft 7 ignores everything
                null = [{"type": "null"}] if setting["$ref"] in headings else []
                setting["anyOf"] = [{"$ref": setting.pop("$ref")}, *null]
                setting.pop("default", None)
            if name == "options":
                setting["type"] = ["object", "null"]
    tracking = definitions["TrackingConfig"]
    for short_form in (tracking, tracking["properties"]["trackers"], tracking["properties"]["tags"]):
        del short_form["type"]  # each may be one name, a list of them, or nothing
    definitions["TaskConfig"]["allOf"] = [
        {
            "if": {"properties": {"name": word(task), "options": {"type": "object"}}, "required": ["name"]},
            "then": {"properties": {"options": {"$ref": f"#/definitions/{options.__name__}"}}},
        }
        for task, options in task_options().items()
    ]
    root = definitions.pop("Config") | {"title": "orchestrator config"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "definitions": definitions}


def json_schema_text() -> str:
    return json.dumps(json_schema(), indent=1) + "\n"
