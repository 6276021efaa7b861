"""The race."""

from functools import partial

import pandas as pd
import pytest
import torch
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.ranking.needs import Needs
from tl_window.ranking.pools import split_prompts


@pytest.fixture(scope="module")
def race(planted):
    def mine(subject, behavior):
        return ["L1/F3", CONTROLLER]

    return tw.compare(planted, shouting(), k=2, rankers=[*tw.rankers.RANKERS, mine], known=[CONTROLLER])


def test_the_gradient_misses_a_silent_controller_that_curvature_and_the_filter_find(planted, race):
    row = tw.attribute(planted, shouting(), CONTROLLER).to_frame().iloc[0]
    assert abs(row.alpha) < 1e-5 < 1 < row.beta
    table, ranks = race.to_frame().set_index("ranker"), race.tables["ranks"].set_index("ranker")["rank"]
    assert (table.reason == "").all() and ranks["gradient"] == 16
    assert table.known[["gradient", "curvature", "causal_filter", "probe", "mine"]].tolist() == [0, 1, 1, 1, 1]
    assert table.loc["causal_filter", ["picked", "best_rate", "pairs", "inert"]].tolist() == [1, 1.0, 12, 0.0]
    assert table.rollouts["causal_filter"] > 100 and table.rollouts["gradient"] == 0 < table.backward["gradient"]
    assert race.funnel.query("ranker == 'mine'").set_index("outcome").neurons.to_dict() == {"inert": 1, "open": 1}


@pytest.mark.thorough
def test_a_small_model_needs_no_contrast_for_curvature_or_the_filter(planted):
    table = tw.compare(planted, shouting(contrast=None), k=2).to_frame().set_index("ranker")
    assert table.controllers[["gradient", "curvature", "causal_filter"]].tolist() == [0, 1, 1]


@pytest.mark.thorough
def test_a_ranker_that_cannot_run_is_listed_with_its_reason(planted):
    table = tw.compare(planted, shouting(margin=None), k=2).to_frame().set_index("ranker")
    assert (
        "no margin" in table.reason["gradient"]
        and table.controllers.isna()["gradient"]
        and table.controllers["screen"] == 1
    )


@pytest.mark.parametrize("behavior", [shouting(), shouting(contrast=None), tw.behaviors.operator()], ids=repr)
def test_the_causal_filter_selects_on_other_prompts_than_it_is_scored_on(behavior):
    selection, scoring = split_prompts(behavior, 4)
    assert selection and scoring and not set(selection) & set(scoring)


@pytest.mark.thorough
def test_a_ranker_gets_what_it_declares_and_is_tested_on_other_prompts(planted):
    given = {}

    @Needs(pool=True, selection_prompts=True)
    def mine(subject, behavior, pool, prompts):
        given.update(pool=pool, prompts=prompts)
        return [CONTROLLER]

    behavior = shouting(contrast=None)
    for ranker, pool in ((mine, 8), (partial(mine, pool=3), 3)):
        tested = tw.compare(planted, behavior, k=1, rankers=[ranker]).meta["behavior"]["prompts"]
        assert given["pool"] == pool and sorted(given["prompts"] + tested) == behavior.prompts


def test_a_grid_of_scores_is_read_by_layer_and_neuron(planted):
    grid = torch.zeros(2, 8)
    grid[0, 5], grid[1, 3] = -2, 1
    picks = tw.compare(planted, shouting(), k=2, rankers={"grid": lambda subject, behavior: grid}).tables["picks"]
    assert picks[["target", "score", "outcome"]].to_numpy().tolist() == [["L0/F5", -2, "open"], ["L1/F3", 1, "inert"]]


def picks_of(planted, ranking):
    return (
        tw.compare(planted, shouting(), 2, {"mine": lambda subject, behavior: ranking}).tables["picks"].target.tolist()
    )


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_scores_by_neuron_are_ranked_by_score(planted, kind):
    assert picks_of(planted, kind({"L1/F0": 0.1, "L1/F3": 0.5, CONTROLLER: 2.0})) == ["L0/F5", "L1/F3"]


@pytest.mark.parametrize(
    ("ranking", "message"),
    [
        (-torch.arange(16.0).view(2, 8), "None of its scores is above 0"),
        ({"L1/F0": -3.0, CONTROLLER: -0.1}, "None of its scores is above 0"),
        ([tw.Direction(0, torch.ones(64)), CONTROLLER], "It gave a direction"),
        ({"L1/F0", "L0/F5"}, "has no order"),
        ({"L1/F0": 0.1, CONTROLLER: float("inf")}, "is infinite"),
    ],
    ids=["negated distances", "log-probabilities", "direction", "set", "infinity"],
)
def test_a_ranking_whose_order_is_unclear_is_refused(planted, ranking, message):
    with pytest.raises(ValueError, match=message):
        picks_of(planted, ranking)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ranker", "selected_on"),
    [
        (partial(tw.rankers.causal_filter, pool=[CONTROLLER]), "behk"),
        (partial(tw.rankers.causal_filter, pool=[CONTROLLER], prompts=["say a", "say z"]), "a"),
        (lambda subject, behavior: tw.rankers.causal_filter(subject, behavior, [CONTROLLER]).top(1), "behk"),
    ],
    ids=["partial", "own prompts", "wrapped"],
)
def test_the_causal_filter_is_tested_on_other_prompts_however_it_is_called(planted, ranker, selected_on):
    tested = tw.compare(planted, shouting(contrast=None), 1, [ranker]).meta["behavior"]["prompts"]
    assert tested == [prompt for prompt in shouting().prompts if prompt[-1] not in selected_on]


def test_picks_that_could_not_be_tested_have_not_failed(planted):
    always = shouting(detect=lambda prompt, reply: True)
    (row,) = tw.compare(planted, always, 2, ["screen"]).to_frame().itertuples()
    assert row.picked == 2 and pd.isna([row.controllers, row.inert]).all() and "already shows" in row.reason
    assert "already shows" in tw.random_controls(planted, CONTROLLER, always, 2).summary()


def test_a_race_that_could_not_be_tested_still_draws_its_ranks(planted):
    present = shouting(detect=lambda prompt, reply: True)
    yields, _, places = tw.plot.rankers(tw.compare(planted, present, 1, ["gradient"], known=[CONTROLLER])).axes
    assert "not tested" in yields.get_yticklabels()[0].get_text() and len(places.collections) == 1


def test_a_known_direction_is_refused_before_any_ranker_runs(planted):
    with pytest.raises(ValueError, match="known holds a direction"):
        tw.compare(planted, shouting(), known=[tw.Direction(0, planted.vector(CONTROLLER))])
