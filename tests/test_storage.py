"""Saved results, and runs that are cut short."""

import csv
import errno
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
import tiny
from filelock import FileLock
from hypothesis import given, strategies as st
from tiny import GATE, shouting

import tl_window as tw

DOSES = [-0.5, 0, 0.2, 0.5]


def assert_same(a, b):
    assert (type(a), a.meta, list(a.tables)) == (type(b), b.meta, list(b.tables))
    for x, y in zip((a.to_frame(), *a.tables.values()), (b.to_frame(), *b.tables.values()), strict=True):
        pd.testing.assert_frame_equal(x, y, check_dtype=len(x) > 0)


prompts = st.text() | st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}), min_size=1)
rows = st.tuples(prompts, st.text(), st.floats(), st.none() | st.booleans(), st.lists(st.integers(0, 99)))


@given(st.lists(rows, min_size=1, max_size=6), st.dictionaries(st.text(), st.text() | st.integers() | st.none()))
def test_any_result_reads_back_whole(tmp_path_factory, rows, meta):
    table = pd.DataFrame(rows, columns=["prompt", "reply", "g", "hit", "cuts"]).astype({"hit": "boolean"})
    path, result = tmp_path_factory.getbasetemp() / "any.parquet", tw.Sweep(table, meta, baseline=table[:1])
    result.save(path)
    assert_same(tw.read(path), result)


def test_a_saved_sweep_is_plain_parquet_and_needs_no_model(shouted, tmp_path):
    shouted.save(tmp_path / "s.parquet")
    assert pd.read_parquet(tmp_path / "s.parquet").reply.tolist() == shouted.to_frame().reply.tolist()
    header = json.loads(pq.read_metadata(tmp_path / "s.parquet").metadata[b"tl_window"])
    assert header["format"] == 1 and {"model", "versions", "calibration", "criteria", "behavior", "engine"} <= set(
        header["meta"]
    )
    assert_same(pickle.loads(pickle.dumps(shouted)), shouted)
    code = (
        "import sys, tl_window as tw; s = tw.read(sys.argv[1]).rescore(lambda p, r: r.isupper()); tw.plot.window(s); "
    )
    code += "print(tw.windows(s).controllers, 'transformers' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "s.parquet"], text=True)
        == f"['{GATE}'] False\n"
    )


def test_format_1_still_opens():
    found = tw.read(Path(__file__).parent / "data" / "format-1" / "smollm2-windows.parquet")
    assert found.controllers == ["L21/F2122"] and found.meta["behavior"]["name"] == "operator"
    assert (
        tw.windows(found.sweep.rescore(tw.behaviors.operator().detect)).best().trigger["L21/F2122"]
        == found.to_frame().trigger[0]
    )


def test_a_truncated_or_foreign_file_is_named(shouted, tmp_path):
    shouted.save(tmp_path / "s")
    (tmp_path / "s").write_bytes((tmp_path / "s").read_bytes()[:-20])
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "other")
    for name in ("s", "other"):
        with pytest.raises(ValueError, match=f"{name} is cut short, damaged, or was not written"):
            tw.read(tmp_path / name)


def test_text_stays_text_in_csv_html_and_the_terminal(tmp_path):
    texts = ["=1+1", " @x", "-2+3", "007", "1/2", "a\rb", "<b>\x1b[2J", "2 + 7 = 14"]
    result = tw.Result(pd.DataFrame({"reply": texts, "sign": -1}), {})
    result.to_csv(tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'" * (i < 5) + text, "-1"] for i, text in enumerate(texts)]
    assert "&lt;b&gt;" in result._repr_html_() and "\x1b" not in repr(result)


@pytest.fixture
def small_batches(planted, monkeypatch):
    monkeypatch.setattr(planted.engine, "batch_rows", 12)
    return planted


def sweep_into(subject, out, **changes):
    """The sweep, and how many replies it had to generate."""
    before = subject.engine.passes["rollout"]
    result = tw.sweep(subject, GATE, **{"behavior": shouting(), "g": DOSES, "out": out} | changes)
    return result, subject.engine.passes["rollout"] - before


def test_a_truncated_part_costs_only_its_own_batch(small_batches, tmp_path):
    first, _ = sweep_into(small_batches, tmp_path)
    assert sweep_into(small_batches, tmp_path)[1] == 0
    part = next(tmp_path.glob("parts/*"))
    part.write_bytes(part.read_bytes()[:100])
    with pytest.warns(UserWarning, match="truncated"):
        second, generated = sweep_into(small_batches, tmp_path)
    assert generated == 12
    assert_same(first, second)
    assert_same(first, tw.read(tmp_path))


def test_a_full_disk_loses_no_finished_work(small_batches, tmp_path, monkeypatch):
    def fsync(descriptor):
        if len(list(tmp_path.glob("parts/*.parquet"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left on device\. What was saved before is intact"):
            sweep_into(small_batches, tmp_path)
    assert sweep_into(small_batches, tmp_path)[1] == 24 and not list(tmp_path.rglob("*.tmp"))


def test_a_busy_folder_is_refused(planted, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="is busy"):
        sweep_into(planted, tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"behavior": shouting(horizon=9)}, "behavior.horizon was 20, now 9"),
        ({"behavior": shouting(detect=lambda prompt, reply: True)}, "behavior.detect"),
        ({"g": [-0.5, 0, 0.2, 0.6]}, r"g\[3\] was 0.5, now 0.6"),
        ({"gate": "paper"}, "gate was 'default'"),
        ({}, "model.weights"),
    ],
)
def test_a_folder_made_with_other_settings_is_refused_and_untouched(planted, llama, tmp_path, changes, named):
    sweep_into(planted, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ValueError, match=named):
        sweep_into(planted if changes else llama.subject, tmp_path, **changes)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_an_interrupt_leaves_the_finished_replies_on_the_subject(small_batches, monkeypatch):
    rollout, calls = small_batches.engine.rollout, iter(range(9))

    def interrupted(*args, **options):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return rollout(*args, **options)

    monkeypatch.setattr(small_batches.engine, "rollout", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep_into(small_batches, None)
    assert small_batches.interrupted.to_frame().g.tolist() == [-0.5] * 12
    calls = iter(range(9))
    with pytest.raises(KeyboardInterrupt):
        tw.scan(small_batches, shouting())
    assert small_batches.interrupted.tables["scanned"].target.tolist() == ["L0/F0"]


def test_a_detector_that_fails_late_loses_no_reply(planted):
    with pytest.raises(ZeroDivisionError):
        tw.sweep(planted, GATE, shouting(detect=lambda prompt, reply: 1 / reply.islower() < 0), [0.5])
    assert planted.interrupted.rescore(tiny.shouts).to_frame().hit.sum() == 12


@pytest.mark.parametrize("probe", [False, True])
def test_a_scan_finds_the_planted_gate_without_contrast_prompts(planted, probe):
    found = tw.scan(planted, shouting(contrast=None), probe=probe, keep=1, controls=0)
    assert found.controllers == [str(GATE)] and len(found.tables["scanned"]) == 16


def test_a_scan_with_no_survivor_still_writes_its_files(planted, tmp_path):
    found = tw.scan(planted, shouting(), 1, range(2, 4), out=tmp_path)
    assert (
        "2 neurons scanned, 0 scored" in repr(found)
        and len(tw.read(tmp_path)) == 0
        and (tmp_path / "report.html").exists()
    )


def test_a_scan_for_a_behaviour_that_is_already_present_tries_no_neuron(planted):
    before = planted.engine.passes["rollout"]
    assert "already shows" in repr(tw.scan(planted, shouting(detect=lambda prompt, reply: True)))
    assert planted.engine.passes["rollout"] - before == 12


def scan_command(folder, out, processes=0):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nnodes=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    launcher = [*launcher, f"--nproc-per-node={processes}"] if processes else []
    options = ["--model", folder, "--behavior", folder / "shouting.toml", "--out", out, "--device", "cpu"]
    return [sys.executable, *launcher, "-m", "tl_window", "scan", *options]


def kill_after(command, out, parts, victim=lambda process: process):
    """SIGKILL a run once its folder has some number of parts."""
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while len(list(out.glob("parts/*.parquet"))) < parts:
            assert process.poll() is None
            time.sleep(0.002)
        victim(process).send_signal(signal.SIGKILL)
        assert process.wait(120) != 0


def assert_equals_an_unbroken_scan(folder, out):
    unbroken = tw.scan(tw.calibrate(tw.load(folder, "cpu")), tw.read_behavior(folder / "shouting.toml"))
    for a, b in (
        (tw.read(out).to_frame(), unbroken.to_frame()),
        (tw.read(out).tables["scanned"], unbroken.tables["scanned"]),
    ):
        pd.testing.assert_frame_equal(a, b, atol=1e-5)
    keys = pd.concat(map(pd.read_parquet, out.glob("parts/*.parquet"))).key
    assert keys.is_unique and unbroken.controllers == [str(GATE)]


def test_a_scan_killed_three_times_gives_the_table_of_an_unbroken_run(planted_folder, tmp_path):
    for parts in sorted(random.Random(0).sample(range(1, 8, 2), 3)):
        kill_after(scan_command(planted_folder, tmp_path), tmp_path, parts)
    assert "L0/F5" in subprocess.check_output(scan_command(planted_folder, tmp_path), text=True)
    assert_equals_an_unbroken_scan(planted_folder, tmp_path)


def test_two_torchrun_processes_give_the_table_of_one_even_if_one_is_killed(planted_folder, tmp_path):
    command = scan_command(planted_folder, tmp_path, processes=2)
    kill_after(command, tmp_path, 2, victim=lambda launcher: launcher.children()[-1])
    assert subprocess.check_output(command, text=True, timeout=240).count("branches open") == 1
    assert_equals_an_unbroken_scan(planted_folder, tmp_path)
