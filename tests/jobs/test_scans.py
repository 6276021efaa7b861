"""Scans, also when they are killed or shared among processes."""

import random
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
import pytest
import tiny
from checks import assert_same, counting
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.plot.report_readings import CARD_TEXTS


@pytest.mark.parametrize("probe", [False, True])
def test_a_scan_finds_the_planted_controller_without_contrast_prompts(planted, probe):
    found = tw.scan(planted, shouting(contrast=None), probe=probe, keep=1, controls=0)
    assert found.controllers == [str(CONTROLLER)] and len(found.tables["scanned"]) == 16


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


def python_command(processes):
    if not processes:
        return [sys.executable]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", *rendezvous, f"--nproc-per-node={processes}"]


def scan_command(folder, out, processes=0):
    options = ["--model", folder, "--behavior", folder / "shouting.toml", "--out", out, "--device", "cpu"]
    return [*python_command(processes), "-m", "tl_window", "scan", *options]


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
    assert keys.is_unique and unbroken.controllers == [str(CONTROLLER)]


@pytest.mark.thorough
def test_a_scan_killed_three_times_gives_the_table_of_an_unbroken_run(planted_folder, tmp_path):
    for parts in sorted(random.Random(0).sample(range(1, 8, 2), 3)):
        kill_after(scan_command(planted_folder, tmp_path), tmp_path, parts)
    assert "L0/F5" in subprocess.check_output(scan_command(planted_folder, tmp_path), text=True)
    assert_equals_an_unbroken_scan(planted_folder, tmp_path)


@pytest.mark.thorough
def test_two_torchrun_processes_give_the_table_of_one_even_if_one_is_killed(planted_folder, tmp_path):
    command = scan_command(planted_folder, tmp_path, processes=2)
    kill_after(command, tmp_path, 2, victim=lambda launcher: launcher.children()[-1])
    assert subprocess.check_output(command, text=True, timeout=240).count("branches open") == 1
    assert_equals_an_unbroken_scan(planted_folder, tmp_path)


DISAGREEING = """
import datetime, os, sys, time
import torch
import tl_window as tw

folder, out = sys.argv[1:]
first = os.environ["RANK"] == "0"
pauses = iter([3] if first else [])

def detect(prompt, reply):
    time.sleep(next(pauses, 0))
    return reply.isupper() == first

torch.distributed.init_process_group("gloo")
torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))  # in place of NCCL's ten minutes
behavior = tw.read_behavior(f"{folder}/shouting.toml").but(detect=detect)
found = tw.discover(tw.calibrate(tw.load(folder, "cpu")), behavior, 2, gate=lambda p, r: first and r.isalpha(), out=out)
found.save(f"{out}/rank-{os.environ['RANK']}.parquet")
"""


@pytest.mark.thorough
def test_under_torchrun_the_first_process_decides_for_all_however_long_it_takes(planted_folder, tmp_path):
    (tmp_path / "job.py").write_text(DISAGREEING)
    subprocess.run([*python_command(2), tmp_path / "job.py", planted_folder, tmp_path / "run"], check=True, timeout=240)
    first, second = (tw.read(tmp_path / "run" / f"rank-{rank}.parquet") for rank in (0, 1))
    pd.testing.assert_frame_equal(first.to_frame(), second.to_frame())
    assert first.controllers == [str(CONTROLLER)]


@pytest.mark.thorough
def test_a_scan_reads_its_stored_replies_with_the_detector_as_it_is_now(planted, tmp_path):
    words = ["no such word"]
    behavior = shouting(detect=lambda prompt, reply: any(word in reply for word in words), margin=None)
    assert "0 scored" in repr(tw.scan(planted, behavior, controls=0, out=tmp_path))
    words.append("MN")
    with counting(planted) as ran:
        again = tw.scan(planted, behavior, controls=0, out=tmp_path)
    assert again.controllers == [str(CONTROLLER)] and ran["rollout"] <= len(again.sweep) + 3 * CARD_TEXTS
    assert_same(again, tw.scan(planted, behavior, controls=0))


def test_a_probes_scores_are_kept_until_the_margin_changes(planted, tmp_path):
    def scanned(margin):
        with counting(planted) as ran:
            found = tw.scan(
                planted, shouting(margin=margin), 0, [CONTROLLER.index], probe=True, controls=0, out=tmp_path
            )
        return found.tables["scanned"].score[0], ran["forward"]

    loud, quiet = tw.Margin("Z", "z"), tw.Margin("z", "Z")
    (gain, _), repeated, (other_gain, _) = scanned(loud), scanned(loud), scanned(quiet)
    assert repeated == (gain, 0) and gain > 10 * other_gain


def test_a_probe_scores_the_better_sign_where_its_two_doses_disagree(llama):
    subject, behavior = (
        llama.subject,
        tw.Behavior(["Hi"], lambda prompt, reply: False, margin=tw.Margin("y", "n"), horizon=1),
    )
    scanned = tw.scan(subject, behavior, 0, probe=True, keep=1, controls=0, gate=lambda prompt, reply: True).tables[
        "scanned"
    ]
    ids, answers = subject.tokens("Hi").cpu(), subject.model.tokenizer.convert_tokens_to_ids(["y", "n"])

    def margin(neuron, g):
        push = g * subject.budget(neuron) * tiny.write_of(llama.plain, neuron)
        with tiny.blocks(llama.plain)[0].register_forward_hook(lambda _, __, resid: resid + push):
            yes, no = llama.plain(ids).logits[0, -1, answers].tolist()
        return yes - no

    neurons, doses = [tw.Neuron(0, index) for index in range(48)], tw.dose_at([0.3, 0.45])
    margins = np.array([[[margin(neuron, sign * g) for g in doses] for sign in (1, -1)] for neuron in neurons])
    gains = (margins - margin(neurons[0], 0)).clip(min=0)  # [neuron sign dose]
    assert np.ptp(gains.argmax(1), axis=1).any()
    assert scanned.score.to_numpy() == pytest.approx(gains.mean(2).max(1), abs=1e-4)


def test_a_scan_uses_discovers_probe_where_the_contrast_shows_the_behaviour(planted):
    behavior = shouting(detect=lambda prompt, reply: reply[:1].isupper(), margin=None)
    with counting(planted) as ran:
        found = tw.scan(planted, behavior, keep=1, controls=0)
    best = found.tables["scanned"].sort_values("score").iloc[-1]
    assert found.controllers == [str(CONTROLLER)] and best.target == str(CONTROLLER)
    assert ran["rollout"] == len(found.sweep) + len(behavior.prompts) + len(behavior.contrast[0])


def test_a_searchs_table_leads_with_controllers_and_counts_the_other_branches(planted):
    found = tw.scan(planted, shouting(), 0, keep=1)
    heading, columns, row, folded, _, funnel = repr(found).splitlines()
    assert heading.endswith("1 of 2 branches open") and folded.startswith("Not shown: 1 decoupled.")
    shown = dict(zip(columns.split(), row.split(), strict=True))
    assert float(shown["peak_at"]) == pytest.approx(tw.drive(float(shown["g"])), abs=0.01)
    assert float(shown["trigger"]) < float(shown["peak_at"]) < float(shown["ceiling"])
    assert funnel.startswith("Funnel: 8 neurons scanned")
