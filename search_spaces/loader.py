"""Loads a study from a file or a built-in name, with `KEY=VALUE` overrides."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import typo_hints, yaml_io
from .dotted_keys import FlatConfig, flatten_config, nest_top_level
from .errors import BadInput, prefix_errors
from .paths import TEST_SETS, FileKeys, is_path_key, is_test_set_key, resolve_paths
from .study import MAX_TEST_SETS, Study, StudySchema
from .typo_hints import get_typo_hint
from .validation import validate_model

BUILT_IN_DIRECTORY = Path(__file__).parent / "builtin"
TEMPLATE_PATH = Path(__file__).parent / "template.yaml"

_TEST_SET_SUFFIXES = (".path", ".mixtures", ".noise", ".rirs", ".snr_db", ".ratio_db", ".talkers")
_QUOTING_HINT = "quote an argument that contains spaces, as in 'seeds=[1, 2]'"
# null removes a table, an arm, a test set, or a searched or ablated key. Elsewhere it is a value.
_REMOVABLE = re.compile(r"(search\.space|ablations|evaluate\.test_sets)\..+")


def find_study(name: str) -> Path:
    """Return the path of the study file or built-in study called `name`."""
    built_in = {path.stem: path for path in BUILT_IN_DIRECTORY.glob("*.yaml")}
    if Path(name).is_file():
        return Path(name).absolute()
    if name in built_in:
        return built_in[name]
    raise BadInput(f"{name} is neither a file nor a built-in study ({', '.join(built_in)})")


def load_study(path: Path, overrides: Iterable[str] = (), file_keys: FileKeys = {}) -> Study:  # noqa: B006
    """Read the study at `path`, apply the `KEY=VALUE` `overrides`, and validate it."""
    document = read_document(path, overrides, file_keys)
    schema_values = {key: document.pop(key) for key in StudySchema.model_fields if key in document}
    test_sets = _collect_test_sets(flatten_config(document, lambda mapping: not mapping))
    settings = {k: v for k, v in flatten_config(document).items() if not is_test_set_key(k)}
    return validate_model(Study, {**schema_values, "settings": settings, "test_sets": test_sets})


def _collect_test_sets(values: FlatConfig) -> dict[str, FlatConfig]:
    """Return the settings of each test set by name. In `values`, empty mappings are leaves."""
    test_sets: dict[str, FlatConfig] = {}
    for key, value in values.items():
        if not is_test_set_key(key) or (key == TEST_SETS and not value):
            continue
        rest = key.removeprefix(TEST_SETS).removeprefix(".")
        name, _, setting = rest.rpartition(".")
        if value == {} or (value is None and not rest.endswith(_TEST_SET_SUFFIXES)):
            test_sets.setdefault(rest, {})
        elif name:
            test_sets.setdefault(name, {})[setting] = value
        else:
            example = "{path: DIRECTORY}" if rest else "{NAME: {}, OTHER: {path: DIRECTORY}}"
            raise BadInput(f"{key}: expected a mapping such as {example}, got {value!r:.200}")
    if len(test_sets) > MAX_TEST_SETS:
        raise BadInput(
            f"{TEST_SETS} has {len(test_sets):,} entries; the maximum is {MAX_TEST_SETS}"
        )
    if "" in test_sets:
        raise BadInput(f"{TEST_SETS}: a test set needs a name")
    return test_sets


def read_document(path: Path, overrides: Iterable[str], file_keys: FileKeys) -> dict[str, Any]:
    """Return the unvalidated study with its name and absolute paths, so that it is relocatable."""
    document = _read_file(path, file_keys)
    for override in overrides:
        apply_override(document, override, file_keys)
    # A section that contains only comments parses as None. For a dotted key, None is a value.
    return {"name": path.stem} | {k: v for k, v in document.items() if v is not None or "." in k}


def _read_file(path: Path, file_keys: FileKeys) -> dict[str, Any]:
    try:
        if path.stat().st_size > yaml_io.MAX_BYTES:
            raise BadInput(f"a study file may have at most {yaml_io.MAX_BYTES:,} bytes")
        text = path.read_bytes()
        if max(text.count(b","), text.count(b"\n")) > yaml_io.MAX_VALUES:  # avoids a slow parse
            raise BadInput(f"a study file may have at most {yaml_io.MAX_VALUES:,} lines or values")
        document = yaml_io.parse_yaml(text)
        if not isinstance(document, dict):
            raise BadInput(
                f"expected a mapping, with lines such as `recipe: gaanet`{get_typo_hint(document)}"
            )
        return resolve_paths(
            nest_top_level(document, StudySchema.model_fields), path.parent, file_keys
        )
    except (BadInput, OSError) as error:
        raise BadInput(f"{path}: {error}") from None


def apply_override(document: dict[str, Any], override: str, file_keys: FileKeys = {}) -> None:  # noqa: B006
    """Apply the `KEY=VALUE` string `override` to `document` in place."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals and text):
        hint = typo_hints.get_line_hint(override) or _QUOTING_HINT
        raise BadInput(f"{override!r} is not of the form KEY=VALUE; {hint}")
    with prefix_errors(override):
        if key.count(".") >= yaml_io.MAX_DEPTH:
            raise BadInput(yaml_io.DEPTH_ERROR)
        value = resolve_paths(_parse_value(key, text), Path.cwd(), file_keys, key)
    should_remove = value is None and bool(_REMOVABLE.fullmatch(key))
    if should_remove and is_test_set_key(key) and not key.endswith(_TEST_SET_SUFFIXES):
        # An entry that is null is a test set without settings, so it must not remain.
        _replace_key(document, key, {}, should_remove=False)
        _replace_key(document, key, None, should_remove=True)
    elif not _replace_key(document, key, value, should_remove):
        _add_key(document, key, value)


def _parse_value(key: str, text: str) -> Any:
    # YAML would truncate `take #2` at the comment, and parse `2024` as a number.
    is_path = is_path_key(key) and not re.match(r"""[\[{"'“„‘]|(?i:null|~)$""", text)
    if key == "name" or is_path:
        return text
    if sum(map(text.count, "[{")) > sum(map(text.count, "]}")) and text[0] in "[{":
        raise BadInput(f"unclosed bracket; {_QUOTING_HINT}")
    return yaml_io.parse_yaml(text)


def _replace_key(node: dict[str, Any], key: str, value: Any, should_remove: bool) -> bool:
    """Replace `key` in `node`, in any mix of dotted and nested form. Return whether it existed."""
    is_found = False
    for name, child in list(node.items()):
        if name == key:
            is_found, node[name] = True, value
            if should_remove and isinstance(child, dict | list):
                del node[name]
        elif name.startswith(f"{key}."):
            del node[name]
        elif key.startswith(f"{name}.") and isinstance(child, dict) and child:
            is_found |= _replace_key(child, key.removeprefix(f"{name}."), value, should_remove)
            if not child:
                del node[name]
    return is_found


def _add_key(node: dict[str, Any], key: str, value: Any) -> None:
    prefixes = [name for name in node if key.startswith(f"{name}.")]
    head = max(prefixes, key=len, default=key.partition(".")[0])
    if head == key:
        node[key] = value
        return
    if not isinstance(node.get(head), dict):
        node[head] = {}
    _add_key(node[head], key.removeprefix(f"{head}."), value)
