"""From a behaviour to its controllers."""

import pytest
import tiny
from checks import assert_same, counting
from tiny import CONTROLLER, shouting

import tl_window as tw


def test_discover_finds_the_planted_controller_and_no_control_opens(planted):
    first = tw.discover(planted, shouting(), k=3).to_frame().iloc[0]
    assert (first.target, first.sign, first.verdict, first.controls, first.controls_open) == (
        str(CONTROLLER),
        1,
        "open",
        3,
        0,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "controller"), [("operator", "L21/F2122"), ("language:zh", "L23/F2501"), ("numbered_list", "L24/F1829")]
)
def test_discover_finds_the_known_controllers(name, controller):
    subject = tw.calibrate(tw.load("HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32"))
    assert controller in tw.discover(subject, tw.behaviors.named(name), controls=0).controllers


def test_controls_are_counted_open_where_any_neuron_would_do(planted):
    # Without a gate, any large dose ends in a run of punctuation.
    mumbling = shouting(detect=lambda prompt, reply: not reply.isalpha())
    found = tw.discover(planted, mumbling, k=1, layers=0, controls=2, gate=lambda prompt, reply: True)
    assert found.to_frame()[["verdict", "controls", "controls_open"]].to_numpy().tolist() == [["open", 2, 2]] * 2
    controls = found.tables["controls"]
    assert controls.target.nunique() == 2 and str(CONTROLLER) not in set(controls.target)
    assert controls.trigger.tolist() == pytest.approx([tw.drive(tiny.MUMBLES)] * 4, abs=0.03)
    assert "2 of 2 matched" in tw.random_controls(planted, CONTROLLER, mumbling.but(horizon=2), 2).summary()


def test_a_larger_k_runs_only_the_new_candidates(planted, tmp_path):
    def discover(k, out):
        with counting(planted) as ran:
            return tw.discover(planted, shouting(), k, controls=0, out=out), ran

    (small, _), (_, repeated), (large, added) = (discover(k, tmp_path) for k in (1, 1, 3))
    screened = 8
    assert not repeated and added["rollout"] == len(large.sweep) - len(small.sweep) + screened
    assert_same(large, discover(3, None)[0])
