"""What is wrong with a cluster file, each thing with its line and key.

What a valid launcher file may still get wrong: open ports, no token, drifting versions and little shared memory.
"""

import difflib
import ipaddress
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft7Validator, ValidationError  # type: ignore[import-untyped]

from orchestrator.config.yaml_io import Keys, Tree
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list

PLACEHOLDER = "replace-me"
_MAX_PROBLEMS = 20
_KINDS = {
    "object": "keys and values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "null": "empty",
}

NO_TOKEN = "so whoever reaches the cluster can run code on it."
MIN_SHM_BYTES = 10**9
LITTLE_SHM = "gives /dev/shm under 1 GB. NCCL, loader processes and Ray's object store all live there."
_WIDEST_PREFIX = 8  # a public range wider than this is as good as everyone


class Review:
    def __init__(self, path: Path, tree: Tree) -> None:
        self._path, self._tree = path, tree
        self._problems: list[tuple[int, str]] = []
        self._warnings: list[tuple[int, str]] = []
        for keys, line in tree.repeats:
            first = tree.lines[keys]
            self._problems.append((line, f"{_dotted(keys)} is given twice, first on line {first}. Keep one."))

    def refuse(self, keys: Keys, problem: str) -> None:
        """`problem` goes on from the key, as in "is missing."."""
        self._problems.append(self._placed(keys, problem))

    def warn(self, keys: Keys, problem: str) -> None:
        self._warnings.append(self._placed(keys, problem))

    def raise_any(self) -> None:
        if problems := self._in_order(self._problems):
            more = [f"There are {len(problems) - _MAX_PROBLEMS:,} more."] if len(problems) > _MAX_PROBLEMS else []
            raise InputError("\n".join(problems[:_MAX_PROBLEMS] + more))

    @property
    def warnings(self) -> list[str]:
        return self._in_order(self._warnings)

    @property
    def placeholders(self) -> list[str]:
        # An alias shares its anchor's very string, so each is named only where it is written.
        written = {id(text): keys for keys, text in reversed(self._tree.texts.items()) if PLACEHOLDER in text}
        return self._in_order(self._placed(keys, "") for keys in written.values())

    def check_schema(self, values: Any, schema: Mapping[str, Any], *, is_whole: bool) -> None:
        """Unless the schema `is_whole`, a key that it lacks may be newer than it."""
        for error in Draft7Validator(schema).iter_errors(values):
            keys = tuple(error.absolute_path)
            if error.validator == "additionalProperties":
                self.check_keys(keys, error.instance, error.schema.get("properties", ()), is_whole=is_whole)
            elif error.validator == "required":
                for name in error.validator_value:
                    if name not in error.instance and not any(_likely(key, [name]) for key in error.instance):
                        self.refuse((*keys, name), "is missing.")
            else:
                self.refuse(keys, _sentence(error))

    def check_keys(self, keys: Keys, given: Iterable[str], known: Iterable[str], *, is_whole: bool = False) -> None:
        names = sorted(known)
        for key in given:
            if key in names:
                continue
            if meant := _likely(key, names):
                self.refuse((*keys, key), f"is not a key. Did you mean {meant}?")
            elif is_whole:
                self.refuse((*keys, key), f"is not a key. The choices are {abbreviated_list(names, 30)}.")
            else:
                self.warn((*keys, key), "is not a key that this check knows.")

    def check_spelling(self, keys: Keys, given: Iterable[str], known: Iterable[str]) -> None:
        """For a place that takes any key."""
        names = list(known)
        self.check_keys(keys, [key for key in given if _likely(key, names, cutoff=0.9)], names)

    def _placed(self, keys: Keys, problem: str) -> tuple[int, str]:
        nearest = keys
        while nearest not in self._tree.lines:
            nearest = nearest[:-1]
        return self._tree.lines[nearest], f"{_dotted(keys) or 'The file'} {problem}".strip()

    def _in_order(self, findings: Iterable[tuple[int, str]]) -> list[str]:
        return [f"{self._path}:{line}: {text}" for line, text in sorted(set(findings))]


def _dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def _likely(key: str, names: Iterable[str], cutoff: float = 0.8) -> str | None:
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(key.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[close[0]] if close else None


def _sentence(error: ValidationError) -> str:
    """A value is shown only where it is no secret: a word from a list, or a number."""
    given, expected = error.instance, error.validator_value
    match error.validator:
        case "type":
            kinds = [expected] if isinstance(expected, str) else expected
            wanted = " or ".join(_KINDS[kind] for kind in kinds)
            if isinstance(given, int | float) and "string" in kinds:
                return f"must be {wanted}. Put quotes round it."
            if isinstance(given, str) and given.isdecimal() and {"integer", "number"} & set(kinds):
                return f"must be {wanted}. Take the quotes off."
            return f"must be {wanted}{', not empty' if given is None else ''}."
        case "enum":
            return f"must be one of {', '.join(expected)}, not {str(given)[:40]}."
        case "minimum":
            return f"must be at least {expected}, not {given}."
        case "minItems":
            return "must not be empty."
        case _:
            return f"must be {error.schema.get('description', f'within {error.validator} {expected}')}."


def check_launcher_safety(given: dict[str, Any], config: dict[str, Any], review: Review) -> None:
    """`config` has Ray's defaults for what the file leaves out."""
    if config.get("auth_mode") == "disabled":
        review.warn(("auth_mode",), f"is disabled, {NO_TOKEN}")
    _check_start(given, config, review)
    for place, rule in enumerate(config["provider"].get("security_group", {}).get("IpPermissions", ())):
        _check_rule(("provider", "security_group", "IpPermissions", place), rule, review)
    if "setup_commands" not in given and "ray-wheels/latest" in " ".join(config.get("setup_commands", ())):
        review.warn(("setup_commands",), "is left out, and Ray's default installs a nightly Ray on a node with none.")
    _check_docker(("docker",), config.get("docker", {}), review)
    for name, node in config["available_node_types"].items():
        _check_docker(("available_node_types", name, "docker"), node.get("docker", {}), review)


def check_pinned(keys: Keys, image: str, review: Review) -> None:
    tag = image.rpartition("/")[2].partition(":")[2]
    if not tag or tag.startswith(("latest", "nightly")):
        review.warn(keys, "names no fixed version, so a node that starts later may get another Ray or torch.")


def _check_start(given: dict[str, Any], config: dict[str, Any], review: Review) -> None:
    key = "head_start_ray_commands"
    commands = " ".join(config.get(key, ()))
    if re.search(r"--dashboard-host[= ]+[\"']?(0\.0\.0\.0|::(?!1))", commands):
        subject = "opens" if key in given else "is left out, and Ray's default opens"
        review.warn(
            (key,),
            f"{subject} the dashboard and the Jobs API on every interface (0.0.0.0). "
            "Use --dashboard-host=127.0.0.1, and reach it with `ray dashboard`.",
        )
    if "ray start" in commands and "--autoscaling-config" not in commands and config["max_workers"]:
        review.warn((key,), "lacks --autoscaling-config=~/ray_bootstrap_config.yaml, so no worker would start.")


def _check_rule(keys: Keys, rule: Any, review: Review) -> None:
    try:
        sources = [one["CidrIp"] for one in rule.get("IpRanges", ())]
        sources += [one["CidrIpv6"] for one in rule.get("Ipv6Ranges", ())]
        networks = [ipaddress.ip_network(source, strict=False) for source in sources]
    except (AttributeError, KeyError, TypeError, ValueError):
        review.refuse(keys, "must be a rule whose IpRanges are such as [{CidrIp: 203.0.113.0/24}].")
        return
    first, last, protocol = rule.get("FromPort"), rule.get("ToPort"), str(rule.get("IpProtocol"))
    is_harmless = protocol.startswith("icmp") or (protocol != "-1" and first == last == 22)
    for network in networks:
        if network.prefixlen < _WIDEST_PREFIX and not str(network).startswith("fc00:") and not is_harmless:
            ports = (
                "every port" if protocol == "-1" else f"port {first}" if first == last else f"ports {first} to {last}"
            )
            review.warn(keys, f"opens {ports} to the world ({network}). Remove it: `ray dashboard` goes through SSH.")


def _check_docker(keys: Keys, docker: dict[str, Any], review: Review) -> None:
    for name, value in docker.items():
        if name.endswith("image") and value:
            check_pinned((*keys, name), value, review)
        elif name.endswith("run_options"):
            size = re.search(r"--shm-size[= ]+[\"']?([\d.]*\d)([kmg]?)", " ".join(map(str, value)).lower())
            if size and int(size[1].partition(".")[0] or 0) * 1024 ** " kmg".index(size[2] or " ") < MIN_SHM_BYTES:
                review.warn((*keys, name), LITTLE_SHM)
    if docker.get("disable_shm_size_detection") and not re.search("--shm-size|--ipc", str(docker)):
        review.warn((*keys, "disable_shm_size_detection"), f"without --shm-size {LITTLE_SHM}")
