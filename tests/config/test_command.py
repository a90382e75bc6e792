"""The `treadle` command finds its subcommands, and imports only what they need."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import treadle
from treadle.__main__ import COMMANDS, main


def test_the_help_lists_every_command_without_importing_torch():
    code = "import sys; from treadle.__main__ import main; main(['--help']); print('torch' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {name} " in said for name in COMMANDS) and said.endswith("False\n")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "Expected a command"),
        (["fti"], "Did you mean 'fit'?"),
        (["train.py"], "treadle run train.py"),
        (["base.yaml"], "--config base.yaml"),
    ],
)
def test_what_is_no_command_gets_advice(words, advice, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 2 and advice in capsys.readouterr().err


def test_options_may_come_before_the_command():
    main(["--config", "base.yaml", "fit"])
    assert Path("treadle_logs/version_0/checkpoints/last.ckpt").exists()


def test_every_public_name_and_package_is_an_attribute():
    assert all(getattr(treadle, name).__name__ == name for name in treadle.__all__)
    assert {"Trainer", "TreadleWarning"} <= set(dir(treadle))
    assert treadle.__getattr__("profilers") is sys.modules["treadle.profilers"]


def test_lowest_txt_has_the_projects_lower_bounds():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    pins = Path(__file__).with_name("lowest.txt").read_text().splitlines()
    for needed in map(Requirement, project["dependencies"]):
        if needed.name not in ("torch", "numpy", "typing-extensions"):
            (lowest,) = [bound.version for bound in needed.specifier if bound.operator == ">="]
            assert f"{needed.name}=={lowest}" in pins
