"""Steps of one shape, which a GPU records and replays. On a CPU they are simply run again."""

from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw
from tl_window.engine import Row, routing
from tl_window.engine.cuda import graphs
from tl_window.engine.cuda.norms import FusedNorm

needs_cuda = pytest.mark.skipif(tiny.DEVICE != "cuda", reason="there is no CUDA GPU")
DOSES = [[], [tw.Dose("L0/F1", 0.6)], [tw.Dose("L2/F3", -0.8, start=2, stop=5), tw.Pin("L1/F7", 9.0)]]


@pytest.fixture
def in_lockstep(monkeypatch):
    """Gives a subject that goes into lockstep from some number of rows down, and the list of its recordings."""

    def make(model, most_rows):
        recordings = []

        def recorder_for(adapter):
            real = graphs.recorder_for(adapter)
            record = real.record if real else lambda step: step
            return SimpleNamespace(most_rows=most_rows, record=lambda step: recordings.append(step) or record(step))

        monkeypatch.setattr(routing, "recorder_for", recorder_for)
        subject = tw.calibrate(model, PROMPTS)
        recordings.clear()
        return subject, recordings

    return make


@pytest.mark.parametrize("most_rows", [12, 9], ids=["from the start", "once some have ended"])
def test_replies_in_lockstep_are_plain_transformers(case, in_lockstep, most_rows):
    subject, recordings = in_lockstep(case.subject.model, most_rows)
    openings = [(), (9,), (8, 7), (5, 6, 7, 8, 9, 10, 11)]  # so that rows end at different steps
    cases = [(prompt, opening, doses) for prompt, opening in zip(PROMPTS, openings, strict=True) for doses in DOSES]
    rows = [Row(subject.encode([prompt])[0], subject.edits(doses), opening) for prompt, opening, doses in cases]
    found = [subject.model.tokenizer.decode(list(reply.tokens)) for reply in subject.engine.generate(rows, 9)]
    assert found == [tiny.reference_reply(case.plain, subject, p, doses, 9, opening) for p, opening, doses in cases]
    assert len(recordings) == (subject.route == "fast")


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "samples": 2}], ids=["greedy", "sampled"])
def test_a_sweeps_cosines_and_gate_are_the_same_in_lockstep(llama, in_lockstep, options):
    tables = []
    for most_rows in (0, 100):
        subject, recordings = in_lockstep(llama.subject.model, most_rows)
        behavior = tw.Behavior(PROMPTS, horizon=12)
        tables.append(tw.sweep(subject, ["L1/F7", "L2/F3"], behavior, [-0.5, 2], **options).to_frame())
        assert bool(recordings) == bool(most_rows)
    pd.testing.assert_frame_equal(*tables, atol=1e-4)


def test_a_finished_row_never_passes_the_models_context(in_lockstep):
    subject, recordings = in_lockstep(tiny.bridge(tiny.plain("gpt2")), 2)
    long, short = subject.engine.generate([Row((5,) * 150, opening=(6,) * 7), Row((5,))], 10)
    assert (len(long.tokens), len(short.tokens), len(recordings)) == (10, 10, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_norm_gives_the_models_own_values(llama, dtype):
    own = type(llama.plain.model.norm)(64).to(tiny.DEVICE, dtype).requires_grad_(False)
    torch.manual_seed(0)
    own.weight.normal_()
    x = 50 * torch.randn(300, 4, 64).to(own.weight)
    with torch.no_grad():
        fused = FusedNorm(own, own.weight, own.variance_epsilon)(x)
    assert torch.isclose(fused, own(x)).float().mean() > 0.999
    torch.testing.assert_close(fused, own(x))


@needs_cuda
def test_a_step_that_waits_for_the_device_is_never_recorded():
    recorder, x = graphs.GraphRecorder(torch.device("cuda:0"), 1), torch.ones(3, device="cuda")
    again = recorder.record(lambda: x * float(x.sum()))
    x += 1
    assert again().tolist() == [12] * 3 and recorder.most_rows == 0
    assert torch.randn(3, device="cuda").isfinite().all()


@needs_cuda
def test_recordings_take_no_more_memory_as_they_go_on(llama):
    reserved = []
    for _ in range(12):
        tw.generate(llama.subject, PROMPTS, DOSES[2], 8)
        reserved.append(torch.cuda.memory_reserved())
    assert llama.subject.engine._router.choose().recorder.most_rows and reserved[-1] == reserved[2]
