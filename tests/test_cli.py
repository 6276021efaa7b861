"""The command."""

import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from tiny import CONTROLLER, shouting
from typer.testing import CliRunner

import tl_window as tw
from tl_window.cli import app


def run(folder, command, *arguments):
    return CliRunner().invoke(app, [command, "--model", str(folder), "--device", "cpu", *map(str, arguments)])


def test_discover_prints_and_writes_its_windows(planted_folder, tmp_path):
    result = run(planted_folder, "discover", "--behavior", planted_folder / "shouting.toml", "-k", 2, "--out", tmp_path)
    first = pd.read_csv(tmp_path / "windows.csv").iloc[0]
    assert (result.exit_code, first.target, first.sign, first.verdict) == (0, str(CONTROLLER), 1, "open")
    assert "L0/F5   +v    open" in result.stdout and (tmp_path / "report.html").exists()


def test_each_command_ends_with_a_next_one_that_works_as_typed(planted_folder, tmp_path, monkeypatch):
    def follow(result):
        _, *words = shlex.split(result.stdout.splitlines()[-1])
        followed = CliRunner().invoke(app, words)
        assert followed.exit_code == 0, followed.output
        return followed

    monkeypatch.chdir(tmp_path)
    shutil.copy(planted_folder / "shouting.toml", "my shouting.toml")
    swept = follow(run(planted_folder, "discover", "--behavior", "my shouting.toml"))
    assert "open L0-F5/report.html" in swept.stdout
    follow(swept)
    assert tw.read_direction("L0-F5/L0-F5.safetensors").layer == 0


def test_a_discovery_that_finds_nothing_offers_more_effort(planted_folder, tmp_path):
    never = (planted_folder / "shouting.toml").read_text().replace("^[A-Z]+$", "never")
    (tmp_path / "never.toml").write_text(never)
    with pytest.warns(UserWarning, match="fired on no reply"):
        result = run(planted_folder, "discover", "--behavior", tmp_path / "never.toml", "-k", 2, "--effort", 0.5)
    assert "--k 2" in result.stdout and result.stdout.endswith(" --effort 2\n")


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


def test_sweep_samples_as_the_library_does(planted_folder, planted, tmp_path):
    behavior = planted_folder / "shouting.toml"
    options = "--temperature", 0.3, "--top-p", 0.9, "--samples", 2, "--seed", 7
    run(planted_folder, "sweep", CONTROLLER, "--behavior", behavior, "-g", 0.5, *options, "--out", tmp_path)
    expected = tw.sweep(planted, CONTROLLER, shouting(), 0.5, temperature=0.3, top_p=0.9, samples=2, seed=7)
    assert list(tw.read(tmp_path).to_frame().reply) == list(expected.to_frame().reply)


def test_describe_prints_and_writes_a_card(planted_folder, tmp_path):
    (tmp_path / "texts.txt").write_text("ab\ncd!e\n")
    result = run(planted_folder, "describe", CONTROLLER, "--texts", tmp_path / "texts.txt", "--out", tmp_path)
    assert "over 2 texts" in result.stdout and "cd!e" in result.stdout and (tmp_path / "L0-F5.html").exists()
    assert list(tw.read(tmp_path / "L0-F5.parquet").tables["contexts"].token) == ["!"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["discover", "--behavior", "oprator"], "Choose from operator"),
        (["discover", "--behavior", "missing.toml"], "There is no file"),
        (["scan", "--layers", "a:b"], "is not a number"),
        (["scan", "--layers", "7"], "layers 0-1"),
        (["scan", "--dtype", "int8"], "Choose float32"),
        (["scan", "--device", "xpu"], 'no XPU device here. Use --device "cpu"'),
        (["scan", "--device", "gpu"], "There is no device 'gpu'"),
        (["scan", "--memory", "0"], "--memory"),
        (["scan", "--behavior", "prompts.txt"], "Give it as --prompts"),
        (["scan", "--column", "question"], "for a file given as --prompts"),
        (["sweep", "21/2122"], "Write a neuron such as L21/F2122 or L12/E3/F40"),
        (["sweep", "L0/F5", "-g", "nan"], "such as -g 0.4"),
        (["sweep", "L0/F5", "--samples", "4"], "Add --temperature 1"),
        (["discover", "--ask", ""], "The instruction is ''"),
        (["discover", "--regex", "a"], "the detector for --ask"),
        (["discover", "--ask", "Shout!", "--behavior", "json"], "Keep one"),
        (["describe", "L9/F5"], "outside this model"),
    ],
)
def test_a_bad_command_gets_a_message_and_no_traceback(planted_folder, arguments, message):
    result = run(planted_folder, *arguments)
    assert isinstance(result.exception, SystemExit) and result.exit_code and message in result.stderr


def test_the_command_takes_any_file_of_prompts_and_speaks_in_options(planted_folder, tmp_path):
    pd.DataFrame({"question": ["say a", "say b"], "id": [1, 2]}).to_excel(tmp_path / "p.xlsx")
    (tmp_path / "bare.toml").write_text('prompts = ["a"]\nregex = "A"')
    options = ["--behavior", tmp_path / "bare.toml", "--prompts", tmp_path / "p.xlsx"]
    assert '--column "NAME"' in run(planted_folder, "discover", *options).stderr
    options += ["--column", "question"]
    assert "use tl-window scan" in run(planted_folder, "discover", *options).stderr
    run(planted_folder, "sweep", CONTROLLER, *options, "-g", 0.5, "--out", tmp_path / "run")
    assert pd.read_csv(tmp_path / "run" / "sweep.csv").prompt.tolist() == ["say a", "say b"]


def test_help_does_not_wait_for_torch():
    code = "import sys, tl_window.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
