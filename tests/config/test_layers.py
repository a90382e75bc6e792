"""Later files, overrides and references."""

from pathlib import Path

import pytest
import yaml

from treadle import CLI, load_config
from treadle.callbacks import EarlyStopping


@pytest.fixture
def printed(command):
    def run(*words):
        outcome = command("fit", "--config", "base.yaml", *words, "--print_config")
        assert outcome.status == 0, outcome.err
        return yaml.safe_load(outcome.out)

    return run


def callbacks(config):
    return [
        (item["class_path"].rpartition(".")[2], item.get("init_args", {}).get("patience"))
        for item in config["trainer"]["callbacks"] or []
    ]


STOP, SAVE = ("EarlyStopping", 9), ("ModelCheckpoint", None)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("callbacks: [{class_path: EarlyStopping, init_args: {patience: 2}}]", [("EarlyStopping", 2), SAVE]),
        (
            "callbacks: {class_path: treadle.callbacks.EarlyStopping, patience: 2}",
            [("EarlyStopping", 2), SAVE],
        ),
        ("callbacks: {EarlyStopping: {patience: 2}}", [("EarlyStopping", 2), SAVE]),
        ("callbacks: {0: {init_args: {patience: 2}}}", [("EarlyStopping", 2), SAVE]),
        ("callbacks: [callbacks.Mine]", [STOP, SAVE, ("Mine", None)]),
        ("callbacks+: {class_path: EarlyStopping, monitor: other}", [STOP, SAVE, ("EarlyStopping", 3)]),
        ("callbacks: {EarlyStopping: null}", [SAVE]),
        ("callbacks: []\n  callbacks+: [callbacks.Mine]", [("Mine", None)]),
        ("callbacks: null", []),
        ("callbacks:", [STOP, SAVE]),
        ("", [STOP, SAVE]),
    ],
)
def test_a_later_file_changes_the_callbacks(later, expected, printed, write):
    config = printed("--config", write(f"trainer:\n  {later}\n"))
    assert callbacks(config) == expected
    if expected[:1] == [("EarlyStopping", 2)]:
        assert config["trainer"]["callbacks"][0]["init_args"]["monitor"] == "val/loss"


def test_the_command_line_appends_a_callback_and_then_sets_its_arguments(printed):
    config = printed(
        "--trainer.callbacks.ModelCheckpoint.filename={epoch}-{val/loss:.2f}",
        "--trainer.callbacks[0].patience=1",
        "--trainer.callbacks+=EarlyStopping",
        "--trainer.callbacks.monitor=other",
        "--trainer.callbacks.init_args.patience=5",
    )
    assert callbacks(config) == [("EarlyStopping", 1), SAVE, ("EarlyStopping", 5)]
    assert config["trainer"]["callbacks"][1]["init_args"]["filename"] == "{epoch}-{val/loss:.2f}"


def test_files_go_in_order_and_overrides_come_last(printed, write):
    second = write("model: {width: 6, note: second}\ntrainer.max_epochs: 8\n", "second.yaml")
    third = write("model: {init_args: {width: 7}}\nfit: {seed_everything: 1}\ntest: {seed_everything: 2}")
    config = printed("--trainer.max_epochs", "-1", "-c", second, "-c", third)
    assert config["model"]["init_args"] == {"width": 7, "inputs": 3, "note": "second", "fail": False}
    assert (config["trainer"]["max_epochs"], config["seed_everything"]) == (-1, 1)


def test_another_class_drops_the_arguments_of_the_first(printed):
    assert printed("--optimizer", "Adam")["optimizer"]["init_args"]["lr"] == 0.001
    assert printed("--optimizer", "torch.optim.SGD")["optimizer"]["init_args"]["lr"] == 0.05


def test_dropped_arguments_are_named(command):
    outcome = command("fit", "-c", "base.yaml", "--optimizer", "Adam", "--print_config")
    assert "Adam replaces SGD, so what was set for that class is dropped: lr." in outcome.err


@pytest.mark.parametrize(
    "words",
    [
        "--model toy.Line --data toy.Points --optimizer SGD --lr_scheduler StepLR -c flat.yaml",
        "-c flat.yaml -c classes.yaml",
        "-c classes.yaml -c flat.yaml",
        "-c flat.yaml --model.init_args.note plain -c classes.yaml --model.class_path toy.Line",
    ],
)
@pytest.mark.parametrize("model", ["{width: 9}", "{init_args: {width: 9}}"])
def test_arguments_and_their_class_may_come_in_any_order(words, model, command, write):
    arguments = "data: {batch_size: 2}\noptimizer: {lr: 0.5}\nlr_scheduler: {step_size: 3, interval: step}"
    write(f"model: {model}\n{arguments}", "flat.yaml")
    write("model: toy.Line\ndata: toy.Points\noptimizer: SGD\nlr_scheduler: StepLR", "classes.yaml")
    outcome = command("fit", *words.split(), "--print_config")
    assert outcome.err == ""
    config = yaml.safe_load(outcome.out)
    expected = {"model": ("width", 9), "data": ("batch_size", 2), "optimizer": ("lr", 0.5)}
    for section, (name, value) in expected.items():
        assert config[section]["init_args"][name] == value
    assert (config["lr_scheduler"]["init_args"]["step_size"], config["lr_scheduler"]["interval"]) == (
        3,
        "step",
    )


def test_a_nested_object_keeps_the_arguments_that_came_before_its_class(write):
    path = write("model: {class_path: toy.Typed, layer: {negative_slope: 0.3}}")
    assert load_config(path, {"model.layer": "LeakyReLU"}).model.given["layer"].negative_slope == 0.3


def test_arguments_without_a_class_go_to_the_class_that_replaces_a_scripts_default(write):
    path = write("model: {width: 9}")
    line = type(load_config("base.yaml").model)
    model = CLI(line, args=["-c", path, "--model", "toy.Wide"], run=False).model
    assert (type(model).__name__, model.width) == ("Wide", 9)


def test_a_section_may_be_a_file_beside_the_one_that_names_it(printed, write):
    write("init_args: {width: 11}", "configs/wide.yaml")
    assert printed("-c", write("model: wide.yaml", "configs/run.yaml"))["model"]["init_args"]["width"] == 11


def test_a_logger_can_be_added_to_a_single_one(printed):
    loggers = printed("--trainer.logger+", "{class_path: CSVLogger, save_dir: ., name: second}")["trainer"][
        "logger"
    ]
    assert [logger["init_args"]["name"] == "second" for logger in loggers] == [False, True]


def test_a_reference_sees_defaults_overrides_and_the_text_as_written(printed, write):
    later = write(
        "x-version: 1.10\nmodel:\n  inputs: ${data.init_args.inputs}\n  note: v${x-version}-${data.inputs}\n"
    )
    assert printed("-c", later)["model"]["init_args"]["inputs"] == 3
    arguments = printed("-c", later, "--data.inputs", "6")["model"]["init_args"]
    assert (arguments["inputs"], arguments["note"]) == (6, "v1.10-6")


def test_a_reference_may_be_relative_computed_or_lead_through_another(printed, write):
    later = """
    x-sizes: {small: [2, 3], pick: small, first: "${.small.0}"}
    x-alias: ${x-sizes}
    model: {width: "${x-alias.first}", inputs: "${x-sizes.${x-sizes.pick}[1]}"}
    """
    arguments = printed("-c", write(later))["model"]["init_args"]
    assert (arguments["width"], arguments["inputs"]) == (2, 3)


def test_a_reference_to_an_object_describes_another_like_it(write):
    later = (
        "x-layer: {class_path: Linear, in_features: 1, out_features: 2}\nmodel:\n  class_path: toy.Typed\n"
    )
    given = load_config(write(later + "  layers: {a: ['${x-layer}', '${x-layer}']}")).model.given
    first, second = given["layers"]["a"]
    assert first is not second and first.out_features == second.out_features == 2


def test_the_environment_is_used_but_never_saved(monkeypatch, write):
    monkeypatch.setenv("TOY_TOKEN", "s3cret")
    monkeypatch.setenv("TOY_WIDTH", "6")
    later = write(
        "x-token: ${oc.env:TOY_TOKEN}\n"
        "model:\n  note: key-${x-token}\n  width: ${oc.env:TOY_WIDTH}\n"
        "data:\n  batch_size: ${oc.env:TOY_UNSET,5}\n"
    )
    experiment = load_config(["base.yaml", later])
    assert (experiment.model.note, experiment.model.width, experiment.datamodule.batch_size) == (
        "key-s3cret",
        6,
        5,
    )
    experiment.fit()
    written = [path for path in Path("treadle_logs").rglob("*") if path.is_file()]
    assert {".ckpt", ".yaml"} <= {path.suffix for path in written}
    assert not [path for path in written if b"s3cret" in path.read_bytes()]

    monkeypatch.setenv("TOY_TOKEN", "other")
    assert load_config(f"{experiment.trainer.log_dir}/config.yaml").model.note == "key-other"


def test_trainer_defaults_lie_beneath_the_config_and_add_their_callbacks():
    mine = EarlyStopping("other")
    defaults = {"max_epochs": 50, "max_steps": 70, "callbacks": [mine]}
    trainer = load_config("base.yaml", trainer_defaults=defaults).trainer
    assert (trainer.max_epochs, trainer.max_steps) == (2, 70)
    assert [c.monitor for c in trainer.callbacks if isinstance(c, EarlyStopping)] == ["val/loss", "other"]
