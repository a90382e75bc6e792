"""How a later file or an override changes the config so far."""

from ..utils.messages import did_you_mean, notice
from .tree import Location, Scalar, Section, Tree, dotted, is_null, is_reference, is_spec, split_key

SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
SCHEDULING_KEYS = ("interval", "frequency", "monitor", "strict", "name")
_OBJECT_PATHS = (("model",), ("data",), ("optimizer",), ("lr_scheduler",))
_CALLBACKS = ("trainer", "callbacks")


def override(config: Section, key: Scalar, value: Tree) -> Section:
    """`config` with `value` laid over what it holds at a dotted key."""
    for name in reversed(split_key(key) or [key]):
        value = {Scalar(name, key.source): value}
    assert isinstance(value, dict)
    return _merge_sections(config, value, Location())


def merge(old: Tree | None, new: Tree, where: Location) -> Tree:
    """`new` laid over `old`. Mappings merge by key and callbacks by class; all else is replaced."""
    if is_null(new) and new == "" and isinstance(old, dict | list):  # An empty section changes nothing.
        return old
    if where.path == _CALLBACKS and (is_spec(new) or _names_class(new)):
        new = [new]
    if where.path == _CALLBACKS and isinstance(old, list) and isinstance(new, list) and new:
        return _merge_by_class(old, new, where)
    changes_part = where.path == _CALLBACKS and isinstance(new, list)
    if is_reference(old) and new and (changes_part or (isinstance(new, dict) and not is_spec(new))):
        raise _part_of_reference(old, where)
    if isinstance(old, dict) and old and _is_class_for(old, new, where):
        new = {Scalar("class_path", getattr(new, "source", "")): new}
    if not isinstance(new, dict):
        return new
    if isinstance(old, list) and old and new and not is_spec(new):
        return _edit_items(old, new, where)
    if old is not None and _names_class(old):
        old = {"class_path": old}
    if not isinstance(old, dict):
        return _merge_sections({}, new, where)
    if is_spec(old) and is_spec(new):
        if not _same_class(old, new):
            _announce_dropped(old, new, where)
            return _merge_sections({}, new, where)
        if "." not in _class_of(new):  # A short name for the class that is there already.
            new = new | {"class_path": old["class_path"]}
    if any(key in section for key in SPEC_KEYS for section in (old, new)):
        old, new = with_init_args(old, where), with_init_args(new, where)
    return _merge_sections(old, new, where)


def _is_class_for(old: Section, new: Tree, where: Location) -> bool:
    """Whether the value `new` names a class to go with the arguments in `old`, and does not replace them."""
    if not _names_class(new):
        return False
    is_object = where.path in _OBJECT_PATHS or any(key in old for key in SPEC_KEYS)
    return is_object or str(new).rpartition(".")[2][0].isupper()


def _announce_dropped(old: Section, new: Section, where: Location) -> None:
    def names(spec: Section) -> list[str]:
        groups = [spec, *(spec.get(key) for key in SPEC_KEYS)]
        return [
            str(name)
            for group in groups
            if isinstance(group, dict)
            for name in group
            if name not in SPEC_KEYS
        ]

    if dropped := [name for name in names(old) if name not in names(new)]:
        notice(
            f"{dotted(where.path)}: {_class_of(new)} replaces {_class_of(old)}, so what was set for that "
            f"class is dropped: {', '.join(dropped)}."
        )


def with_init_args(spec: Section, where: Location) -> Section:
    """`spec` in full: `{class_path: A, x: 1}` is short for `{class_path: A, init_args: {x: 1}}`."""
    own_keys = SPEC_KEYS + (SCHEDULING_KEYS if where.path == ("lr_scheduler",) else ())
    full = {key: value for key, value in spec.items() if key in own_keys}
    loose = {key: value for key, value in spec.items() if key not in own_keys}
    if loose:
        given = as_section(full.get("init_args"), where / "init_args")
        for key in loose.keys() & given.keys():
            raise (where / key).error("This is given twice, inside init_args and beside it.")
        full["init_args"] = given | loose
    return full


def as_section(tree: Tree | None, where: Location) -> Section:
    """`tree`, which must be a mapping or empty."""
    if isinstance(tree, dict):
        return tree
    if tree is None or is_null(tree):
        return {}
    found = "a list" if isinstance(tree, list) else repr(tree)
    raise where.at(tree).error(f"Expected indented lines of the form 'key: value', received {found}.")


def _merge_sections(old: Section, new: Section, where: Location) -> Section:
    merged = dict(old)
    appends = [key for key in new if _appends(key, old, where)]
    for key, value in new.items():
        if key not in appends:
            merged[key] = merge(old.get(key), value, where / key)
    for key in appends:
        name = Scalar(key[:-1], key.source)
        earlier = merged.get(name, [])
        if is_reference(earlier):
            raise _part_of_reference(earlier, where / name)
        is_switch = isinstance(earlier, Scalar) and isinstance(earlier.value, bool | None)
        merged[name] = ([] if is_switch else _as_list(earlier)) + _as_list(new[key])
    return merged


def _as_list(tree: Tree) -> list[Tree]:
    return tree if isinstance(tree, list) else [tree]


def _part_of_reference(reference: Scalar, where: Location) -> Exception:
    return where.error(
        f"This is the reference {reference}, so one part cannot be changed. Change its source."
    )


def _appends(key: str, old: Section, where: Location) -> bool:
    """Whether `key` is `name+` for a list. In a mapping of data it may be a label such as `A+`."""
    return key.endswith("+") and (key[:-1] in old or where.path == ("trainer",))


def _merge_by_class(old: list[Tree], new: list[Tree], where: Location) -> list[Tree]:
    merged = list(old)
    unpaired = list(range(len(old)))
    for item in new:
        same = [index for index in unpaired if _same_class(old[index], item)]
        if sum(_same_class(item, other) for other in new) < sum(_same_class(item, other) for other in old):
            raise _ambiguous(item, same, where)
        if same:
            unpaired.remove(same[0])
            merged[same[0]] = merge(old[same[0]], item, where / same[0])
        else:
            merged.append(item)
    return merged


def _edit_items(old: list[Tree], edits: Section, where: Location) -> Tree:
    """Change the items that `edits` names by index or class. Other keys go to the last object."""
    if not _class_of(old[-1]) and not all(type(key.value) is int for key in edits):
        return edits
    items = dict(enumerate(old))
    for key, value in edits.items():
        if type(key.value) is not int and not _names_class(key):
            key, value = Scalar("-1", key.source), {key: value}
        index = _index_of(key, old, where)
        if is_null(value) and _class_of(old[index]):
            items.pop(index, None)
        else:
            items[index] = merge(items.get(index), value, where.at(key) / index)
    return list(items.values())


def _index_of(key: Scalar, items: list[Tree], where: Location) -> int:
    if type(key.value) is int:
        if not -len(items) <= key.value < len(items):
            raise (where / key).error(f"The list has the indices 0 to {len(items) - 1}.")
        return key.value % len(items)
    same = [index for index, item in enumerate(items) if _same_class(item, key)]
    if not same:
        names = [_class_of(item).rpartition(".")[2] for item in items]
        remedy = did_you_mean(key, names) or f" Add one first, with '{where.path[-1]}+: {key}'."
        raise (where / key).error(f"The list has no {key}, only {', '.join(names)}.{remedy}")
    if len(same) > 1:
        raise _ambiguous(key, same, where)
    return same[0]


def _ambiguous(item: Tree, indices: list[int], where: Location) -> Exception:
    return where.at(item).error(
        f"The list has several of {_class_of(item)}, at the indices {indices}. Name one by its index, "
        f"as in '{where.path[-1]}: {{{indices[-1]}: {{...}}}}', or add another with '{where.path[-1]}+'."
    )


def _names_class(tree: Tree) -> bool:
    if not isinstance(tree, Scalar) or not isinstance(tree.value, str):
        return False
    return all(map(str.isidentifier, tree.split("."))) and ("." in tree or tree[0].isupper())


def _class_of(tree: Tree) -> str:
    return str(tree["class_path"]) if is_spec(tree) else str(tree) if _names_class(tree) else ""


def _same_class(one: Tree, other: Tree) -> bool:
    """Whether both name the same class, perhaps one of them by its short name."""
    first, second = _class_of(one), _class_of(other)
    return bool(first) and (first == second or first.endswith(f".{second}") or second.endswith(f".{first}"))
