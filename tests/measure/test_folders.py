"""A run's folder gives the results of a fresh run, and runs only what it lacks."""

import errno
import os
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import tiny
import torch
from checks import assert_same, counting
from filelock import FileLock
from hypothesis import given, strategies as st
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw

DOSES = [-0.5, 0, 0.2, 0.5]


def sweep_into(subject, out, **changes):
    """The sweep, and how many replies it had to generate."""
    with counting(subject) as ran:
        result = tw.sweep(subject, **{"targets": CONTROLLER, "behavior": shouting(), "g": DOSES, "out": out} | changes)
    return result, ran["rollout"]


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


def test_an_interrupt_leaves_the_finished_replies_on_the_subject(small_batches, monkeypatch):
    generate, calls = small_batches.engine.generate, iter(range(9))

    def interrupted(*args, **options):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return generate(*args, **options)

    monkeypatch.setattr(small_batches.engine, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep_into(small_batches, None)
    assert small_batches.interrupted.to_frame().g.tolist() == [-0.5] * 12
    calls = iter(range(9))
    with pytest.raises(KeyboardInterrupt):
        tw.scan(small_batches, shouting(contrast=None))
    assert small_batches.interrupted.tables["scanned"].target.tolist() == ["L0/F0"]


def test_a_detector_that_fails_late_loses_no_reply(planted):
    with pytest.raises(ZeroDivisionError):
        tw.sweep(planted, CONTROLLER, shouting(detect=lambda prompt, reply: 1 / reply.islower() < 0), [0.5])
    assert planted.interrupted.rescore(tiny.shouts).to_frame().hit.sum() == 12


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("changes", "new_replies"),
    [
        ({"g": [*DOSES, 0.7]}, 12),
        ({"g": [0.5]}, 0),
        ({"targets": ["L1/F3", CONTROLLER]}, 36),
        ({"behavior": shouting(level=0.8)}, 0),
        ({"behavior": shouting(detect=lambda prompt, reply: "Z" in reply)}, 0),
        ({"behavior": shouting(prompts=["say z", "say c", "say c"])}, 4),
        ({"behavior": shouting(horizon=9)}, 48),
        ({"gate": "paper"}, 0),
        ({"mode": "pin"}, 48),
        ({"start": 2}, 36),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_another_call_runs_only_its_new_replies_and_keeps_the_earlier_result(planted, tmp_path, changes, new_replies):
    first, _ = sweep_into(planted, tmp_path)
    second, generated = sweep_into(planted, tmp_path, **changes)
    assert generated == new_replies
    assert_same(second, sweep_into(planted, None, **changes)[0])
    assert_same(tw.read(tmp_path), second)
    assert_same(tw.read(tmp_path / "earlier" / "1"), first)


def test_a_direction_of_the_same_name_but_other_values_is_another_target(planted, tmp_path):
    for sign, hits in ((1, [0, 0, 0, 1]), (-1, [1, 0, 0, 0])):
        result, _ = sweep_into(planted, tmp_path, targets=tw.Direction(0, sign * planted.vector(CONTROLLER), "mine"))
        assert result.rates().rate.tolist() == hits


@pytest.mark.thorough
def test_a_reply_that_a_search_cut_short_never_stands_in_a_sweep(planted, tmp_path):
    assert "collapse" in set(tw.find_windows(planted, CONTROLLER, shouting(), out=tmp_path).sweep.to_frame().stop)
    swept, generated = sweep_into(planted, tmp_path, g=None)
    assert_same(swept, sweep_into(planted, None, g=None)[0])
    assert generated < len(swept) - 100 and type(tw.read(tmp_path)) is tw.Sweep


class Gate:
    def __init__(self, banned):
        self.banned = banned

    def __call__(self, prompt, reply):
        return not any(letter in reply for letter in self.banned)


def test_a_gate_that_changed_in_any_way_judges_again(planted, tmp_path):
    gate = Gate(banned=[])
    assert sweep_into(planted, tmp_path, gate=gate)[0].rates().coherent.tolist() == [1, 1, 1, 1]
    gate.banned.append("M")
    again, generated = sweep_into(planted, tmp_path, gate=gate)
    assert again.rates().coherent.tolist() == [1, 1, 1, 0] and generated == 0


def test_the_default_gate_judges_again_only_under_other_criteria(planted, tmp_path):
    sweep_into(planted, tmp_path)
    with counting(planted) as ran:
        sweep_into(planted, tmp_path)
    strict = replace(planted, criteria=tw.Criteria(max_surprise=1e-3, free_surprise=1))
    assert not ran and sweep_into(strict, tmp_path)[0].rates().coherent.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_versioned_detector_is_asked_again_only_under_a_new_version(planted, tmp_path, grouped):
    asked = []

    def paid(prompt, reply):
        asked.append(reply)
        return [text.isupper() for text in reply] if grouped else reply.isupper()

    def calls_at(version):
        asked.clear()
        detect = tw.Versioned(paid, "paid", version)
        result, _ = sweep_into(
            planted, tmp_path, behavior=shouting(detect=tw.GroupDetector(detect) if grouped else detect)
        )
        assert result.rates().rate.tolist() == [0, 0, 0, 1]
        return len(asked)

    distinct = 2 if grouped else 24  # three of the doses give the same text
    assert [calls_at(1), calls_at(1), calls_at(2)] == [distinct, 0, distinct]


@pytest.mark.parametrize("broken", ["detect", "gate"])
def test_a_folder_whose_function_raised_can_be_read_and_finished(planted, tmp_path, broken):
    def fails(prompt, reply):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        sweep_into(planted, tmp_path, **({"gate": fails} if broken == "gate" else {"behavior": shouting(detect=fails)}))
    so_far = tw.read(tmp_path)
    assert_same(so_far, planted.interrupted)
    assert len(so_far) == 36 and so_far.to_frame().hit.isna().all()
    assert so_far.to_frame().coherent.isna().all() == (broken == "gate")
    assert tw.windows(so_far.rescore(tiny.shouts, gate="paper")).controllers == [str(CONTROLLER)]
    mended, generated = sweep_into(planted, tmp_path)
    assert generated == 0
    assert_same(mended, sweep_into(planted, None)[0])


def test_an_unfinished_call_is_read_in_place_of_the_one_before(planted, tmp_path):
    sweep_into(planted, tmp_path)
    with pytest.raises(TypeError):
        sweep_into(planted, tmp_path, targets="L1/F3", behavior=shouting(detect=lambda prompt, reply: 0.7))
    assert set(tw.read(tmp_path).to_frame().target) == {"L1/F3"}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def assert_refused(subject, folder, named):
    before = files_in(folder)
    with pytest.raises(ValueError, match=named):
        sweep_into(subject, folder)
    assert files_in(folder) == before


def test_one_weight_moved_by_its_last_bit_is_noticed_and_named(own, tmp_path):
    sweep_into(own, tmp_path / "run")
    weight = own.model.blocks[1].mlp.W_out.data
    before = weight[40, 20].clone()
    weight[40, 20] = torch.nextafter(before, before + 1)
    assert_refused(own, tmp_path / "run", r"weights changed, in \S*\.1\.mlp")
    weight[40, 20] = before
    assert sweep_into(tw.calibrate(own.model, PROMPTS), tmp_path / "run")[1] == 0


def test_another_model_config_or_calibration_is_refused_by_name(planted, llama, tmp_path):
    subject = tw.calibrate(tiny.bridge(llama.plain), PROMPTS)
    sweep_into(subject, tmp_path)
    assert_refused(planted, tmp_path, "weights changed")
    assert_refused(tw.calibrate(subject.model, PROMPTS[:3]), tmp_path, "calibrated on other prompts")
    assert_refused(replace(subject, norms=1.01 * subject.norms), tmp_path, "‖r‖ of layer 0")
    subject.model.original_model.model.rotary_emb.inv_freq *= 1.1
    assert_refused(subject, tmp_path, "output changed although its weights did not")


HOOKS = {
    "scale": lambda amount: lambda resid, hook: resid * (1 + 1e-6 * amount),
    "reply only": lambda amount: lambda resid, hook: resid + 1e-3 * amount if resid.shape[1] == 1 else resid,
    "large values only": lambda amount: lambda resid, hook: resid.clamp(max=500 + amount),
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_is_known_by_what_it_does(llama, tmp_path, kind):
    def hooked(amount):
        return llama.subject.model.hooks(fwd_hooks=[("blocks.2.hook_resid_pre", HOOKS[kind](amount))])

    with hooked(1):
        sweep_into(llama.subject, tmp_path)
    with hooked(1):
        assert sweep_into(llama.subject, tmp_path)[1] == 0
    with hooked(2):
        assert_refused(llama.subject, tmp_path, "hooks on the model changed")
    assert_refused(llama.subject, tmp_path, "hooks on the model changed")


@pytest.mark.parametrize("text", ["[]", "{", '{"format": 2}', '{"format": 1}'])
def test_a_damaged_run_file_is_named(planted, tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    assert_refused(planted, tmp_path, "run.json is damaged")
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        tw.read(tmp_path)


def test_a_hook_that_differs_only_on_a_later_prompt_leaves_no_stale_reply(llama, tmp_path):
    subject, cue = llama.subject, llama.subject.model.tokenizer.convert_tokens_to_ids("Z")
    embedded = llama.plain.model.embed_tokens.weight[cue].detach().to(tiny.DEVICE)
    behavior = tw.Behavior([*"abcdefghijkl", "ZZZ"], horizon=4)

    def sweep_with(scale, out):
        def hook(resid, hook):
            return torch.where((resid == embedded).all(-1, keepdim=True), scale * resid, resid)

        with subject.model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", hook)]):
            return tw.sweep(subject, "L1/F7", behavior, [0.5], out=out).to_frame()

    first, resumed, fresh = sweep_with(1, tmp_path), sweep_with(-9, tmp_path), sweep_with(-9, None)
    assert first.reply[12] != fresh.reply[12]
    pd.testing.assert_frame_equal(resumed, fresh, atol=1e-5)


def edit_a_weight(call, amount):
    call["subject"].model.blocks[1].mlp.W_out.data[7] *= 1 + amount


def add_a_hook(call, amount):
    call["subject"].model.add_hook("blocks.2.hook_resid_pre", lambda resid, hook: resid + amount)


def edit_the_template(call, amount):
    call["subject"].model.tokenizer.chat_template += "!" * amount


def change_criteria(call, amount):
    call["subject"] = replace(call["subject"], criteria=tw.Criteria(max_surprise=0.1 * amount, free_surprise=amount))


def changing_behavior(**fields):
    return lambda call, n: call.update(behavior=call["behavior"].but(**{k: make(n) for k, make in fields.items()}))


CHANGES = {
    "weights": edit_a_weight,
    "hooks": add_a_hook,
    "template": edit_the_template,
    "criteria": change_criteria,
    "calibration": lambda call, n: call.update(subject=tw.calibrate(call["subject"].model, PROMPTS[:n], chat=n != 2)),
    "prompts": changing_behavior(prompts=lambda n: PROMPTS[:n][::-1]),
    "horizon": changing_behavior(horizon=lambda n: 2 + n),
    "level": changing_behavior(level=lambda n: n / 4),
    "detector": changing_behavior(detect=lambda n: lambda prompt, reply: len(set(reply)) == n),
    "gate": lambda call, n: call.update(gate=lambda prompt, reply: len(set(reply)) >= n),
    "targets": lambda call, n: call.update(targets=[tw.Neuron(1, 7), tw.Neuron(n, 0)]),
    "mode": lambda call, n: call.update(mode=("inject", "neuron", "pin")[n - 1]),
    "start": lambda call, n: call.update(start=n - 1),
    "job": lambda call, n: call.update(job=tw.find_windows if n == 1 else partial(tw.sweep, g=[0, 0.5, -0.3 * n])),
}
MAY_BE_REFUSED = {"weights", "hooks", "calibration", "template"}
changes = st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(1, 3)), min_size=1, max_size=2)


@pytest.mark.thorough
@given(st.lists(changes, min_size=1, max_size=2))
def test_a_run_resumed_after_any_change_equals_a_fresh_one_or_is_refused(llama, tmp_path_factory, rounds):
    def run(out):
        return call["job"](**{name: value for name, value in call.items() if name != "job"}, out=out)

    behavior = tw.Behavior(PROMPTS[:3], lambda prompt, reply: "e" in reply, horizon=4)
    subject, folder = tw.calibrate(tiny.bridge(llama.plain), PROMPTS[:1]), tmp_path_factory.mktemp("run")
    call = {"job": partial(tw.sweep, g=[0, 0.5]), "subject": subject, "targets": "L1/F7", "behavior": behavior}
    run(folder)
    made = set()
    for own in rounds:
        for name, amount in own:
            CHANGES[name](call, amount)
            made.add(name)
        try:
            resumed = run(folder)
        except ValueError as refusal:
            assert "holds the replies of another model" in str(refusal) and made & MAY_BE_REFUSED
        else:
            assert_same(resumed, run(None))
