"""The command."""

import subprocess
import sys

import pandas as pd
import pytest
from tiny import CONTROLLER
from typer.testing import CliRunner

from tl_window.cli import app


def run(folder, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--model", str(folder), "--device", "cpu"])


def test_discover_prints_and_writes_its_windows(planted_folder, tmp_path):
    result = run(planted_folder, "discover", "--behavior", planted_folder / "shouting.toml", "-k", 2, "--out", tmp_path)
    first = pd.read_csv(tmp_path / "windows.csv").iloc[0]
    assert (result.exit_code, first.target, first.sign, first.verdict) == (0, str(CONTROLLER), 1, "open")
    assert "L0/F5   +v      open" in result.stdout and (tmp_path / "report.html").exists()


def test_sweep_keeps_every_reply(planted_folder, tmp_path):
    result = run(
        planted_folder,
        "sweep",
        CONTROLLER,
        "--behavior",
        planted_folder / "shouting.toml",
        "-g",
        -0.5,
        "-g",
        0.5,
        "--out",
        tmp_path,
    )
    assert "1 of 2 branches open" in result.stdout and pd.read_csv(tmp_path / "sweep.csv").hit.sum() == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["discover", "--behavior", "oprator"], "Choose from operator"),
        (["discover", "--behavior", "missing.toml"], "There is no file"),
        (["scan", "--layers", "a:b"], "is not a number"),
        (["scan", "--layers", "7"], "layers 0-1"),
        (["scan", "--dtype", "int8"], "Choose float32"),
    ],
)
def test_a_bad_command_gets_a_message_and_no_traceback(planted_folder, arguments, message):
    result = run(planted_folder, *arguments)
    assert isinstance(result.exception, SystemExit) and result.exit_code and message in result.stderr


def test_help_does_not_wait_for_torch():
    code = "import sys, tl_window.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
