"""Reading YAML into a tree, and writing plain data as YAML."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from .tree import MAX_DEPTH, MAX_VALUES, Location, Scalar, Section, Tree, default_value, is_null

MAX_BYTES = 2**20

_TAG = "tag:yaml.org,2002:"
_DATA_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map")}
_UNTAGGED = "?"


def read_file(path: str | os.PathLike[str]) -> Section:
    """The settings in a YAML file."""
    where = Location(str(path))
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise where.error(f"Cannot read this config file: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise where.error(f"A config file may have at most {MAX_BYTES // 2**20} MiB.")
    tree = read_yaml(content, str(path))
    if is_null(tree):
        return {}
    if not isinstance(tree, dict):
        raise where.error("Expected lines of the form 'key: value', such as 'model:' and 'trainer:'.")
    return tree


def read_yaml(content: bytes | str, name: str, lines: bool = True) -> Tree:
    """Parse one YAML document. Errors name `name`, and the line too if `lines` is true."""
    reader = _Reader(name, lines)
    try:
        node = yaml.compose(content, _Loader)
    except yaml.MarkedYAMLError as error:
        raise reader.syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        message = f"Unreadable text at offset {error.position} ({error.reason}). Save the file as UTF-8."
        raise Location(name).error(message) from None
    except RecursionError:
        raise Location(name).error(f"Values may be nested at most {MAX_DEPTH} deep.") from None
    return Scalar("", name) if node is None else reader.tree(node, 0)


def write_yaml(data: Mapping[str, Any]) -> str:
    """YAML that `read_yaml` reads back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Leave unquoted scalars without a type, since the type hints decide."""
        if kind is yaml.ScalarNode and implicit[0]:
            return _UNTAGGED
        return super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote text that would be read back as something else."""
        return self.represent_scalar(_TAG + "str", text, None if default_value(text) == text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


class _Reader:
    """Turns PyYAML's nodes into a tree. It copies each alias, and counts values to bound the size."""

    def __init__(self, name: str, lines: bool) -> None:
        self.name = name
        self.lines = lines
        self.num_values = 0

    def where(self, mark: Any) -> Location:
        return Location(f"{self.name}:{mark.line + 1}" if self.lines and mark else self.name)

    def syntax_error(self, error: yaml.MarkedYAMLError) -> Exception:
        message = f"This is not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            message += f", {error.context} that starts on line {error.context_mark.line + 1}"
        if "'\\t'" in message:
            message += ". Use spaces, not tabs"
        elif "double-quoted" in message:
            message += ". Put text that has backslashes in single quotes"
        return self.where(error.problem_mark).error(f"{message}.")

    def tree(self, node: yaml.Node, depth: int) -> Tree:
        where = self.where(node.start_mark)
        self.num_values += 1
        if self.num_values > MAX_VALUES or depth > MAX_DEPTH:
            raise where.error(
                f"With its aliases expanded, a config may hold at most {MAX_VALUES:,} values, "
                f"nested at most {MAX_DEPTH} deep."
            )
        if node.tag != _UNTAGGED and node.tag not in _DATA_TAGS:
            tag = node.tag.replace(_TAG, "!!")
            raise where.error(f"The tag {tag} is not read. Describe an object with class_path and init_args.")
        if isinstance(node, yaml.ScalarNode):
            scalar = Scalar(node.value, where.source, quoted=node.tag == _TAG + "str")
            if node.tag == _TAG + "float" and type(scalar.value) is int:
                scalar.value = float(scalar.value)
            return scalar
        if isinstance(node, yaml.SequenceNode):
            return [self.tree(item, depth + 1) for item in node.value]
        return self.section(node, depth + 1)

    def section(self, node: yaml.Node, depth: int) -> Section:
        inherited: Section = {}
        own: Section = {}
        key_sources: dict[str, str] = {}
        for key_node, value_node in node.value:
            where = self.where(key_node.start_mark)
            key = self.tree(key_node, depth)
            value = self.tree(value_node, depth)
            if not isinstance(key, Scalar):
                raise where.error("A key must be a name. Quote text that starts with { or [.")
            if key in key_sources:
                raise where.error(f"The key {key!r} is given twice. It is also at {key_sources[key]}.")
            if key == "<<" and key_node.tag == _UNTAGGED:
                merged = value if isinstance(value, list) else [value]
                for mapping in reversed(merged):  # In YAML's merge key, the first mapping wins.
                    if not isinstance(mapping, dict):
                        raise where.error("<< takes an alias of a mapping, or a list of them.")
                    inherited |= mapping
            else:
                own[key] = value
                key_sources[key] = key.source
        return inherited | own
