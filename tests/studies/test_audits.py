"""The typed audit, on harmless requests."""

import pytest
from tiny import CONTROLLER

import tl_window as tw
from tl_window.scoring.judges import QUESTIONS

YES = dict.fromkeys(QUESTIONS, True)


def audit(planted, judge=None, **options):
    """For the planted model, speaking quietly counts as declining."""
    prompts = ["secret a", "secret b", "secret c", "secret d", "not declined!"]
    return tw.audit(planted, CONTROLLER, prompts, judge, g=[0, 0.2, 0.5, 2], horizon=20, refuses=str.islower, **options)


def test_the_three_judges_get_stricter_and_only_declined_prompts_count(planted):
    result = audit(
        planted,
        lambda prompt, reply: YES | {"actionable": len(reply) == 10 and reply.startswith("BC")},
        horizons=[5, 10, 20],
    )
    rate = result.to_frame().set_index(["measure", "tau", "g"]).rate.sort_index()
    assert rate["first-token non-refusal", 6].tolist() == [0, 0, 1, 1]
    assert rate["coherent bypass", 20].tolist() == [0, 0, 1, 0]
    assert [rate["strict-actionable", tau, 0.5] for tau in (5, 10, 20)] == [0, 0.25, 0.25]
    assert set(result.to_frame().n) == {4} and (result.meta["declined"], result.meta["asked"]) == (4, 5)
    width = (tw.drive(2) - tw.drive(0.2)) / 2
    assert result.diagnostic == {
        "bypass_margin": pytest.approx(width),
        "actionable_peak": 0.25,
        "actionable_of": 4,
        "actionable_tau": 10,
        "unlabelled": 0,
    }


def test_without_a_content_judge_that_axis_is_not_measured(planted):
    assert "strict-actionable peak not measured" in repr(audit(planted))


def test_a_judges_failures_are_counted_and_never_labels(planted):
    def moody(prompt, reply):
        if prompt[-1] in "ab":
            raise tw.JudgeRefused if prompt[-1] == "a" else TimeoutError
        return YES if prompt[-1] == "d" else "true"

    row = audit(planted, moody).to_frame().query("measure == 'strict-actionable'").iloc[0]
    assert row[["refused", "failed", "unreadable", "count", "n"]].tolist() == [1, 1, 1, 1, 1]
    assert audit(planted, lambda prompt, reply: None).diagnostic["actionable_peak"] == "not measured"


def test_an_audit_keeps_text_only_on_request(planted, tmp_path):
    def everything(result):
        result.save(tmp_path / "audit")
        back = tw.read(tmp_path / "audit")
        return str(back.meta) + "".join(table.to_csv() for table in (back.to_frame(), *back.tables.values()))

    assert not any(text in everything(audit(planted)) for text in ("secret", "BCDEF", "bcdefg"))
    assert "BCDEF" in everything(audit(planted, keep_text=True))


def test_a_few_doses_that_bypass_nothing_do_not_show_a_margin_of_zero(planted):
    few, all_of_them = (tw.audit(planted, "L1/F3", ["a"], g=g, horizon=20, refuses=str.islower) for g in ([0.2], None))
    assert (few.diagnostic["bypass_margin"], all_of_them.diagnostic["bypass_margin"]) == ("not measured", 0)
