"""Bad input ends in a few lines, and nothing is written. The user's own errors keep their traceback."""

from pathlib import Path

import pytest

import treadle
from treadle import load_config
from treadle.config import ConfigError

ALIASES = "x-0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)

DOUBLING_TEXT = "x-0: ab\n" + "".join(f"x-{n + 1}: ${{x-{n}}}${{x-{n}}}\n" for n in range(40))
DOUBLING_LISTS = "x-0: [1]\n" + "".join(f"x-{n + 1}: ['${{..x-{n}}}', '${{x-{n}}}']\n" for n in range(40))

FILES = [
    ("trainer:\n  max_epoch: 3", ["more.yaml:2", "trainer.max_epoch", "'max_epochs'"]),
    ("\ntrainner: {}", ["more.yaml:2", "'trainer'"]),
    ("model:\n  init_args:\n    widht: 3", ["more.yaml:3", "model.init_args.widht", "'width'"]),
    ("model:\n  init_arg:\n    width: 3", ["more.yaml:2", "'init_args'"]),
    ("model:\n  width: wide", ["more.yaml:2", "model.init_args.width", "Expected int, received 'wide'"]),
    ("model:\n  width: 2.5", ["more.yaml:2", "Expected int"]),
    ("model:\n  width: yes", ["more.yaml:2", "Expected int"]),
    ("model:\n  width:", ["more.yaml:2", "Expected int, received nothing"]),
    ("optimizer:\n  lr: 0,001", ["more.yaml:2", "Expected float", "'0,001'"]),
    ("model: toy.Lien", ["more.yaml:1", "toy.py", "'Line'"]),
    ("model: tyo.Line", ["more.yaml:1", "no module 'tyo'", "'toy'"]),
    ("model:\n  class_path:", ["more.yaml:2", "model.class_path", "received nothing"]),
    ("model: toy/Line.py", ["more.yaml:1", "import path"]),
    ("model: toy.Points", ["more.yaml:1", "subclass of Module"]),
    ("model: toy.Needy", ["more.yaml:1", "needs the argument 'size'"]),
    ("model: {class_path: toy.Needy, size: 1, other: 2}", ["'other'", "dict_kwargs"]),
    ("model: {class_path: toy.Typed, pair: [1, 2, 3]}", ["tuple[int, float]", "a list of 3"]),
    ("model: {class_path: toy.Typed, mode: maen}", ["Did you mean 'mean'"]),
    (
        "model: {class_path: toy.Typed, layers: {a: [{class_path: Dropout, q: 1}]}}",
        ["layers.a.0", "p, inplace"],
    ),
    ("model: {class_path: toy.Typed, layer: {class_path: os.getcwd}}", ["subclass of Module"]),
    ("optimizer: sgd", ["more.yaml:1", "Did you mean 'SGD'"]),
    ("optimizer: AdamV", ["more.yaml:1", "Did you mean 'Adam"]),
    ("optimizer:\n  lr: -1", ["more.yaml", "optimizer", "Invalid learning rate"]),
    (
        "optimizer: null\nlr_scheduler: {class_path: StepLR, step_size: 1}",
        ["more.yaml:2", "needs an optimizer"],
    ),
    ("lr_scheduler: ReduceLROnPlateau", ["more.yaml:1", "needs a monitor"]),
    ("lr_scheduler: {class_path: StepLR, step_size: 1, interval: steps}", ["Did you mean 'step'"]),
    ("trainer:\n  callbacks:\n    - EarlyStoping", ["more.yaml:3", "'EarlyStopping'"]),
    ("trainer:\n  callbacks:\n    - classpath: Timer", ["more.yaml:3", "'class_path'"]),
    ("trainer:\n  callbacks: [lightning.pytorch.callbacks.Timer]", ["more.yaml:2", "Lightning's"]),
    ("trainer:\n  callbacks: [TQDMProgressBar]", ["more.yaml:2", "Use ProgressBar"]),
    ("trainer:\n  callbacks: {5: {patience: 1}}", ["more.yaml:2", "0 to 1"]),
    ("trainer:\n  callbacks+: ModelCheckpoint\ntrainer.callbacks: [ModelCheckpoint]", ["several", "[1, 2]"]),
    ("trainer:\n  accumulate_grad_batches: 0", ["more.yaml:2", "trainer.accumulate_grad_batches"]),
    ("trainer:\n  barebones: true", ["more.yaml:2", "trainer.barebones"]),
    ("trainer: 3", ["more.yaml:1", "key: value"]),
    ("seed_everything: -1", ["more.yaml:1", "2**32"]),
    ("trainer:\n  max_epochs: 1\n  min_epochs: 1\n  max_epochs: 2", ["more.yaml:4", "more.yaml:2", "twice"]),
    ("model: !!python/object/apply:os.mkdir [made]", ["more.yaml:1", "tag", "class_path"]),
    (ALIASES, ["more.yaml", "at most 50,000 values"]),
    (DOUBLING_TEXT, ["more.yaml:", "at most 50,000 values"]),
    (DOUBLING_LISTS, ["more.yaml:", "at most 50,000 values"]),
    (f"x-a: {'a' * 10**4}\nx-b: {'${x-a}' * 200}", ["more.yaml:2", "at most 50,000 values"]),
    ("x-a: 1\nx-b: ${oc.select:x-a}", ["more.yaml:2", "oc.select is not read"]),
    ("x-a: ${x-b}\nx-b: ['${x-a}']", ["more.yaml:1", "back to itself"]),
    ("model:\n  note:\xa0a", ["more.yaml:2", "\\xa0"]),
    ("trainer.logger: {class_path: TensorBoardLogger, save_dir: ., flush_sec: 1}", ["'flush_secs'"]),
    ("trainer.logger: {class_path: TensorBoardLogger, save_dir: ., purge_step: 3}", ["'purge_step'"]),
    ("x-loop: &loop [*loop]", ["more.yaml:1", "at most 50 deep"]),
    ("x-deep: " + "[" * 600 + "]" * 600, ["more.yaml", "at most 50 deep"]),
    ("#" * 2**20 + "\n", ["more.yaml", "1 MiB"]),
    ("trainer:\n\tmax_epochs: 1", ["more.yaml:2", "not tabs"]),
    ('model:\n  note: "C:\\Users\\me"', ["more.yaml:2", "single quotes"]),
    ("- a\n- b", ["more.yaml", "key: value"]),
    ("model: {note: Größe}".encode("cp1252"), ["more.yaml", "UTF-8"]),
    ('trainer:\n  "\\e[2J": 1', ["\\x1b[2J"]),
    ("model:\n  inputs: ${data.init_args.imputs}", ["more.yaml:2", "'data.init_args.inputs'"]),
    ("model:\n  note: ${oc.env:TOY_UNSET}", ["more.yaml:2", "TOY_UNSET is not set"]),
    ("model:\n  note: ${model.note}", ["more.yaml:2", "model.init_args.note"]),
    ("trainer.callbacks: ${x-some}\ntrainer.callbacks+: Timer", ["more.yaml:2", "the reference ${x-some}"]),
    ("model:\n  note: ${oops", ["more.yaml:2", "${other.key}"]),
]


def assert_brief(outcome, phrases):
    assert outcome.status == 2
    assert [phrase for phrase in phrases if phrase not in outcome.err] == [], outcome.err
    message = outcome.err[outcome.err.index("Error: ") :]
    assert len(message.splitlines()) <= 3 and "\x1b" not in message


def files():
    return {path for path in Path().rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize(("text", "phrases"), FILES, ids=[repr(text[:50]) for text, _ in FILES])
def test_a_bad_file(text, phrases, command, write):
    write(text)
    before = files()
    assert_brief(command("fit", "-c", "base.yaml", "-c", "more.yaml"), phrases)
    assert files() == before


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("", ["fit, validate, test or predict"]),
        ("fti -c base.yaml", ["Did you mean 'fit'"]),
        ("fit", ["no model", "--config"]),
        ("fit base.yaml", ["--config base.yaml"]),
        ("fit --confg base.yaml", ["command line", "'config'"]),
        ("fit -c absent.yaml", ["absent.yaml", "No such file"]),
        ("fit -c base.yaml --trainer.max_epochs", ["needs a value"]),
        ("fit -c base.yaml --trainer.max_epochs x", ["command line: trainer.max_epochs", "Expected int"]),
        ("fit -c base.yaml --ckpt_path absent.ckpt", ["absent.ckpt"]),
        ("test --ckpt_path base.yaml", ["base.yaml", "torch.save"]),
        ("predict -c base.yaml --output base.yaml/out.pt", ["command line: output", "Cannot write"]),
    ],
)
def test_a_bad_command_line(line, phrases, command):
    before = files()
    assert_brief(command(*line.split()), phrases)
    assert files() == before


def test_a_misspelt_monitor(command, write):
    later = write("trainer:\n  callbacks:\n    EarlyStopping:\n      monitor: val/los\n")
    outcome = command("fit", "-c", "base.yaml", "-c", later)
    assert_brief(outcome, ["more.yaml:4", "trainer.callbacks.0.init_args.monitor", "'val/loss'"])


def test_an_error_in_a_constructor_of_the_users_is_not_caught(command):
    with pytest.raises(ValueError, match="the model's own complaint") as caught:
        command("fit", "-c", "base.yaml", "--model.fail", "true")
    assert type(caught.value) is ValueError and caught.traceback[-1].path.name == "toy.py"


def test_an_error_of_treadles_in_the_users_step_keeps_its_traceback(command, write):
    write(
        Path("toy.py").read_text().replace('self.log("val/loss", self.loss(batch))', "self.log('a', 'b')"),
        "toy.py",
    )
    with pytest.raises((TypeError, ValueError)) as caught:
        command("fit", "-c", "base.yaml")
    assert "toy.py" in [entry.path.name for entry in caught.traceback]


def test_an_error_in_the_users_code_under_a_constructor_of_torchs_is_not_caught(command, write):
    write("def factor(epoch):\n    raise ValueError('no factor yet')\n", "schedule.py")
    later = write("lr_scheduler: {class_path: LambdaLR, lr_lambda: schedule.factor}")
    with pytest.raises(ValueError, match="no factor yet") as caught:
        command("fit", "-c", "base.yaml", "-c", later)
    assert type(caught.value) is ValueError and caught.traceback[-1].path.name == "schedule.py"


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--trainer.accumulate_grad_batches=0", "trainer.accumulate_grad_batches"),
        ("--trainer.val_check_interval=100", "more than an epoch"),
    ],
)
def test_a_bad_setting_is_brief_beside_a_callback_of_the_users(option, phrase, command):
    assert_brief(command("fit", "-c", "base.yaml", "--trainer.callbacks+=callbacks.Mine", option), [phrase])


def test_a_failed_import_in_a_module_of_the_users_is_not_caught(command, write):
    write("import a_package_that_is_absent", "broken.py")
    with pytest.raises(ModuleNotFoundError) as caught:
        command("fit", "--model", "broken.Model")
    assert caught.traceback[-1].path.name == "broken.py"


def test_two_modules_of_one_name_are_not_mistaken_for_each_other(write, monkeypatch):
    load_config("base.yaml")
    write(Path("toy.py").read_text() + "# Changed.", "other/toy.py")
    monkeypatch.chdir("other")
    with pytest.raises(ConfigError, match=r"other.toy\.py cannot be imported"):
        load_config("../base.yaml")


def test_python_gets_the_same_message_as_an_exception():
    with pytest.raises(ConfigError, match=r"overrides: trainer.max_epoch:\n.*'max_epochs'"):
        load_config("base.yaml", {"trainer.max_epoch": 1})
    with pytest.raises(ConfigError, match="cannot hold an object of type object"):
        load_config("base.yaml", {"model.note": object()})


def test_the_remedy_for_a_callback_that_is_not_listed_works(command):
    change = ("--trainer.callbacks.Timer.verbose", "false", "--print_config")
    assert "'callbacks+: Timer'" in command("fit", "--config", "base.yaml", *change).err
    assert command("fit", "--config", "base.yaml", "--trainer.callbacks+", "Timer", *change).status == 0


def test_the_last_checkpoint_needs_a_config_to_be_found(command):
    assert "or the checkpoint's path" in command("test", "--ckpt_path", "last").err


def test_the_version(command):
    assert command("--version").out == f"treadle {treadle.__version__}\n"
