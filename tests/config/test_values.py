"""A value means what its type hint and its writer mean."""

import math
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from treadle import load_config
from treadle.config import ConfigError
from treadle.config.tree import to_python
from treadle.config.yaml_io import read_yaml, write_yaml

CASES = [
    ("rate: 5e-4", 0.0005),
    ("rate: 1", 1.0),
    ("rate: -.inf", float("-inf")),
    ("count: 1_000", 1000),
    ("count: 010", 10),
    ("count: 1e5", 100000),
    ("count: '12'", 12),
    ("text: no", "no"),
    ("text: 1.10", "1.10"),
    ("text: 007", "007"),
    ("text: 00:12:00:00", "00:12:00:00"),
    ("text: 2024-01-02", "2024-01-02"),
    ("text: 'a: [b]'", "a: [b]"),
    ("text: '\\${kept}'", "${kept}"),
    ("text: Größe 寸法", "Größe 寸法"),
    ("maybe: null", None),
    ("maybe: None", None),
    ("maybe: 'null'", "null"),
    ("maybe: 1.10", "1.10"),
    ("flag: no", False),
    ("amount: 1", 1),
    ("amount: 1.0", 1.0),
    ("mode: no", "no"),
    ("mode: 16", 16),
    ("path: 2024", Path("2024")),
    ("span: 1:30:00", timedelta(minutes=90)),
    ("pair: [1, 2]", (1, 2.0)),
    ("labels: [no, 1.10, C++]", ["no", "1.10", "C++"]),
    ("table: {1: on}", {1: "on"}),
    ("anything: {a: '1.10', b: 1e-3, A+: [off]}", {"a": "1.10", "b": 0.001, "A+": [False]}),
    ("anything: {no: 1, 2: 3}", {"no": 1, 2: 3}),
    ("entry: {count: 1, label: no}", {"count": 1, "label": "no"}),
    ("kind: GELU", nn.GELU),
    ("untyped: no", "no"),
    ("untyped: 3", 3),
    ("function: torch.nn.functional.relu", nn.functional.relu),
    ("kind: torch.nn.GELU", nn.GELU),
    ("library: math", math),
    ("dtype: bfloat16", torch.bfloat16),
    ("dtype: torch.float16", torch.float16),
]


@pytest.fixture
def given_to_model(write):
    def load(*lines):
        text = "model:\n  class_path: toy.Typed\n  init_args:\n" + "".join(f"    {line}\n" for line in lines)
        return load_config(write(text)).model.given

    return load


@pytest.mark.parametrize(("line", "expected"), CASES)
def test_a_value_is_read_by_its_hint_and_again_from_the_printed_config(
    line, expected, given_to_model, command, write
):
    name = line.partition(":")[0]
    assert repr(given_to_model(line)[name]) == repr(expected)
    printed = write(command("fit", "-c", "more.yaml", "--print_config").out, "printed.yaml")
    assert repr(load_config(printed).model.given[name]) == repr(expected)


def test_an_enum_goes_by_name_or_value(given_to_model):
    assert (
        given_to_model("colour: BLUE")["colour"].name == given_to_model("colour: b")["colour"].name == "BLUE"
    )


def test_a_named_tuple_is_a_mapping(given_to_model):
    assert given_to_model("size: {height: 2, unit: no}")["size"] == (2, "no")


def test_a_function_can_be_given_some_of_its_arguments(given_to_model):
    given = given_to_model("function: {class_path: torch.nn.functional.leaky_relu, negative_slope: 0.5}")
    assert given["function"](torch.tensor(-2.0)) == -1


def test_built_in_callbacks_take_mappings_and_functions(write):
    later = """
    trainer.callbacks:
      - {class_path: GradientAccumulationScheduler, scheduling: {0: 3}}
      - {class_path: LambdaCallback, on_fit_end: toy.mark}
    """
    experiment = load_config(["base.yaml", write(later)])
    assert experiment.fit().global_step == 2 and experiment.model.note == "marked"


def test_objects_nest_in_containers_and_come_from_functions(given_to_model):
    given = given_to_model(
        "layer: {class_path: Sequential, args: [{class_path: GELU}, {class_path: toy.make_layer, size: 2}]}",
        "layers: {losses: [{class_path: CrossEntropyLoss, weight: [1.0, 2.0]}]}",
        "anything: {class_path: torch.nn.Linear, init_args: {in_features: 1, out_features: 3}}",
    )
    assert repr(given["layer"]) == repr(nn.Sequential(nn.GELU(), nn.Linear(2, 2)))
    assert given["layers"]["losses"][0].weight.tolist() == [1.0, 2.0]
    assert given["anything"].out_features == 3


def test_changing_part_of_a_default_object_keeps_the_rest(given_to_model):
    given = given_to_model("shape: {name: 1.10}", "layer: {p: 0.3}", "optimizer: {lr: 0.25}")
    assert (given["shape"].depth, given["shape"].name) == (5, "1.10")
    assert (given["layer"].p, given["layer"].inplace) == (0.3, True)
    optimizer = given["optimizer"]([nn.Parameter(torch.ones(1))])
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.SGD, 0.25)


def test_arguments_reach_a_base_class_through_kwargs(command):
    def width(**overrides):
        return load_config([], {"model": "toy.Wide", **overrides}).model.width

    assert (width(), width(**{"model.width": 4})) == (8, 4)
    printed = yaml.safe_load(command("fit", "--model", "toy.Wide", "--print_config").out)
    assert printed["model"]["init_args"] == {"factor": 2}


POSTPONED = """
from __future__ import annotations
from typing import TYPE_CHECKING
import toy
if TYPE_CHECKING:
    from torch import nn
    from elsewhere import Unknown

class Child(toy.Line):
    def __init__(self, layer: nn.Module, other: Unknown = None, **kwargs):
        super().__init__(inputs=2, **kwargs)
        self.layer, self.other = layer, other
"""


def test_postponed_hints_and_the_hints_of_a_base_class_are_used(write):
    write(POSTPONED, "postponed.py")
    config = write("model: {class_path: postponed.Child, layer: GELU, other: 3, note: no}")
    model = load_config(config).model
    assert (type(model.layer), model.other, model.note) == (nn.GELU, 3, "no")
    with pytest.raises(ConfigError, match="no argument 'inputs'"):  # The subclass sets it itself.
        load_config(config, {"model.inputs": 5})


def test_an_optimizer_may_forward_its_parameters_through_args():
    section = {"class_path": "toy.Tagged", "tag": "mine", "lr": 0.25}
    optimizer = load_config("base.yaml", {"optimizer": section}).model.configure_optimizers()
    assert (optimizer.tag, optimizer.defaults["lr"]) == ("mine", 0.25)


def test_dict_kwargs_go_to_open_kwargs():
    overrides = {
        "model": {"class_path": "toy.Needy", "init_args": {"size": 1}, "dict_kwargs": {"other": "7"}}
    }
    assert load_config([], overrides).model.rest == {"other": "7"}


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("01._-+exo:nNone~<"),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1.<n"), inner, max_size=3),
        max_leaves=6,
    )
)
def test_what_is_written_is_read_back(value):
    assert repr(to_python(read_yaml(write_yaml({"key": value}), "text"))) == repr({"key": value})


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: ("---\n# Größe\n" + text.replace("\n", "  \n\n") + "lr_scheduler:\n...").encode(),
        lambda text: text.replace("7", "'7'").replace("5e-2", '"5e-2"').encode(),
        lambda text: text.replace("toy.Points", "toy.Points\n  init_args:").encode(),
        lambda text: (
            "x-watch: &watch {monitor: val/loss, patience: 1}\n"
            + text.replace("monitor: val/loss\n        patience", "<<: *watch\n        patience")
        ).encode(),
    ],
    ids=[
        "bom",
        "bom-crlf",
        "utf-16",
        "spaces-and-markers",
        "quoted",
        "empty-section",
        "merge-key",
    ],
)
def test_a_file_saved_another_way_is_the_same_config(resave, write):
    clean = load_config("base.yaml").config
    other = load_config(write(resave(Path("base.yaml").read_text()))).config
    assert {key: other[key] for key in clean} == clean
