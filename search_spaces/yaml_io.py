"""Parses and dumps YAML 1.2. Mapping keys are always strings."""

import io
import re
from itertools import pairwise
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from . import typo_hints
from .errors import BadInput

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
DEPTH_ERROR = f"the document expands to over {MAX_DEPTH} levels"
_TAG = "tag:yaml.org,2002:"
_PASTED_KEY = r"^\s|\s$"
_PASTED_VALUE = rf"{_PASTED_KEY}|^[“„‘].*[”“’]$"


def parse_yaml(text: str | bytes) -> Any:
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _validate_tree(root)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        raise BadInput(_format_error(error, text)) from None
    except (YAMLError, ValueError, KeyError) as error:  # the last two come from a tag such as !!int
        raise BadInput(f"not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput(DEPTH_ERROR) from None


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        """Quote a value that `parse_yaml` would reject as pasted text."""
        style = '"' if re.search(_PASTED_VALUE, value) else style
        return super().represent_scalar(tag, value, style, anchor)


def dump_yaml(tree: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()


def _format_error(error: MarkedYAMLError, text: str | bytes) -> str:
    """Format `error`, with a hint for its line or the two before it, where the cause often is."""
    line_number = error.problem_mark.line + 1 if error.problem_mark else 1
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).splitlines()
    reason = ", ".join(filter(None, [error.context, error.problem]))
    message = f"line {line_number}: not valid YAML: {reason}"
    for number, line in reversed(list(enumerate(lines[:line_number], start=1))[-3:]):
        if hint := typo_hints.get_line_hint(line.removeprefix("\ufeff")):
            return f"{message}\nIn line {number}, {hint}."
    return message


def _validate_tree(root: Node) -> None:
    """Normalize the nodes below `root`, and enforce the size limits with aliases expanded."""
    pending, value_count, size = [(root, 0)], 0, 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, MappingNode):
            _normalize_keys(node)
            _reject_decimal_comma_in_mapping(node)
            size += sum(len(key.value) for key, _ in node.value)
            pending += [(value, depth + 1 + key.value.count(".")) for key, value in node.value]
        elif not isinstance(node, ScalarNode):
            _reject_decimal_commas_in_list(node)
            pending += [(item, depth + 1) for item in node.value]
        else:
            size += len(node.value)
            _reject_pasted_characters(node, _PASTED_VALUE)
            if node.tag in (f"{_TAG}timestamp", f"{_TAG}value"):
                node.tag = f"{_TAG}str"
        value_count += 1
        if depth > MAX_DEPTH:
            raise BadInput(DEPTH_ERROR)
        if value_count > MAX_VALUES or size > MAX_BYTES:
            raise BadInput(
                f"the document expands to over {MAX_VALUES:,} values or {MAX_BYTES:,} characters"
            )


def _normalize_keys(mapping: MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, value in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise BadInput(f"line {line}: a key must be a scalar")
        _reject_pasted_characters(key, _PASTED_KEY)
        if key.value in lines:
            raise BadInput(f"duplicate key {key.value!r} in lines {lines[key.value]} and {line}")
        lines[key.value] = line
        if key.tag != f"{_TAG}merge":
            key.tag = f"{_TAG}str"
        if key.value == "name" and isinstance(value, ScalarNode) and value.value:
            value.tag = f"{_TAG}str"


def _reject_pasted_characters(node: ScalarNode, pattern: str) -> None:
    """Reject enclosing curly quotes and no-break spaces, which YAML would keep in the value."""
    if not node.style and re.search(pattern, node.value):
        raise BadInput(
            f"line {node.start_mark.line + 1}: {node.value!r}{typo_hints.get_typo_hint(node.value)}"
        )


def _reject_decimal_comma_in_mapping(mapping: MappingNode) -> None:
    """Reject `{lr: 0,5}`, which YAML parses as two keys."""
    for (_, before), (key, value) in pairwise(mapping.value):
        if _are_one_number(before, key) and value.value == "":
            raise _build_decimal_comma_error(before, key)


def _reject_decimal_commas_in_list(sequence: Node) -> None:
    """Reject `[0,01]` and `[0,5, 1,5]`. `[1,5]` is a valid list of two."""
    pairs = list(pairwise(sequence.value))
    joined = [_are_one_number(*pair) for pair in pairs]
    mixed = sum(joined) > 1 and not any(map(all, pairwise(joined)))
    for (integer_part, fraction), is_joined in zip(pairs, joined, strict=True):
        if is_joined and (mixed or re.match(r"0\d", fraction.value)):
            raise _build_decimal_comma_error(integer_part, fraction)


def _are_one_number(integer_part: Node, fraction: Node) -> bool:
    return (
        all(isinstance(node, ScalarNode) and not node.style for node in (integer_part, fraction))
        and integer_part.end_mark.index + 1 == fraction.start_mark.index
        and bool(re.fullmatch(r"-?\d+,\d+(e-?\d+)?", f"{integer_part.value},{fraction.value}"))
    )


def _build_decimal_comma_error(integer_part: Node, fraction: Node) -> BadInput:
    text = f"{integer_part.value},{fraction.value}"
    return BadInput(
        f"line {integer_part.start_mark.line + 1}: {text}{typo_hints.get_typo_hint(text)}"
    )
