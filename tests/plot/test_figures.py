"""Figures, by what they draw."""

from itertools import pairwise

import matplotlib
import numpy as np
import pytest
import tiny
from hypothesis import given, strategies as st
from matplotlib.figure import Figure
from matplotlib.image import imread
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.plot.dose_tables import steady_line


@pytest.fixture(scope="module")
def searched(planted):
    return tw.find_windows(planted, [CONTROLLER, "L1/F3"], shouting())


def test_the_window_is_shaded_from_trigger_to_control_end_on_the_callers_axes(shouted):
    style, ax = dict(matplotlib.rcParams), Figure().add_subplot()
    assert tw.plot.window(shouted, ax=ax) is ax.figure and dict(matplotlib.rcParams) == style
    (shade,), row = ax.patches, tw.windows(shouted).best().iloc[0]
    assert (shade.get_x(), shade.get_x() + shade.get_width()) == pytest.approx((row.trigger, row.control_end))


def test_a_name_with_dollar_signs_is_not_typeset(planted):
    sweep = tw.sweep(planted, tw.Direction(0, planted.vector(CONTROLLER), "$x_$"), shouting(), [0.5])
    assert tw.plot.window(sweep)._repr_png_().startswith(b"\x89PNG")


def test_token_views_carry_the_measured_values(planted):
    activations = tw.plot.tokens(planted, CONTROLLER, shouting())
    assert activations.lines[0][1:] == (["m", "!"], [0, pytest.approx(0.504, abs=1e-3)])
    cosines, dosed = tw.plot.tokens(planted, tw.Dose(CONTROLLER, 0.5, start=1, stop=3), "a", horizon=4).lines
    assert "".join(cosines[1]) == "<s>abCDe" and [value > 0 for value in dosed[2]] == [
        False,
        False,
        True,
        True,
        False,
        False,
    ]
    assert cosines[2] == pytest.approx([0, 0, tw.drive(0.5), tw.drive(0.5), 0, 0], abs=1e-3)


def test_bars_are_labelled_by_whatever_columns_name_the_conditions(planted):
    stacked = tw.stack(planted, [tw.Dose(CONTROLLER, 0.5)], shouting())
    renamed = tw.Result(stacked.to_frame().rename(columns={"k": "start"}), stacked.settings)
    (ax,) = tw.plot.rates(renamed).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["start = 0", "start = 1, L0/F5"]
    assert [bar.get_width() for bar in ax.patches] == [0, 1]


def labels(figure):
    return {text.get_text() for text in figure.legends[0].get_texts()}


def test_a_window_figure_says_what_was_measured_and_explains_every_mark(searched):
    figure = tw.plot.window(searched, CONTROLLER)
    assert figure.get_suptitle() == "shouting · tiny · n = 12 prompts"
    curves = {"coherent", "hit and coherent", "hit, even if collapsed", "95% interval", "run on fewer prompts"}
    edges = {"trigger", "trigger's interval", "ceiling", "ceiling's interval", "window of control", "level that opens"}
    assert labels(figure) == curves | edges


def test_the_open_sign_gets_most_of_the_width_and_a_lone_sign_all_of_it(searched, planted):
    def share_right_of_zero(result):
        (ax,) = tw.plot.window(result, CONTROLLER).axes
        return 1 - (ax.transData - ax.transAxes).transform((0, 0))[0]

    assert share_right_of_zero(searched) == pytest.approx(0.8, abs=0.03)
    assert share_right_of_zero(tw.sweep(planted, CONTROLLER, shouting(), [0.2, 0.5])) > 0.9


def test_a_figure_saves_at_300_dots_an_inch(searched, tmp_path):
    figure = tw.plot.window(searched, CONTROLLER)
    figure.savefig(tmp_path / "window.png")
    assert imread(tmp_path / "window.png").shape[1] == round(300 * figure.get_figwidth())


def test_one_prompt_that_always_hits_draws_no_sawtooth_in_a_search(planted):
    first = shouting().prompts[0]
    found = tw.find_windows(planted, "L1/F3", shouting(detect=lambda prompt, reply: prompt == first))
    rates = found.sweep.rates().query("0 < g < 0.7").rate
    assert (rates.diff() > 0.3).sum() >= 2  # the rungs themselves do jump
    (line,) = (line for line in tw.plot.window(found).axes[0].lines if line.get_label() == "hit and coherent")
    assert line.get_ydata().max() < 0.1


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2, max_size=12))
def test_a_steady_line_meets_the_whole_doses_and_does_not_turn_between_them(rungs):
    shares = np.array([0, *(hits / 4 for hits, _ in rungs)])
    n = np.array([12.0, *(12 if is_whole else 4 for _, is_whole in rungs)])
    line = steady_line(shares, n)
    assert (line[n == 12] == shares[n == 12]).all()
    for first, last in pairwise([*np.flatnonzero(n == 12), len(n) - 1]):
        steps = np.diff(line[first : last + 1])
        assert (steps > -1e-9).all() or (steps < 1e-9).all()


def test_an_overlay_has_each_target_on_its_better_sign_up_to_its_ceiling(searched):
    figure = tw.plot.overlay(searched.sweep, [CONTROLLER, "L1/F3"])
    (line,) = (line for line in figure.axes[0].lines if line.get_label() == "L0/F5 on +v")
    x, y = line.get_data()
    assert x[y == 1].min() == pytest.approx(tw.drive(tiny.SHOUTS), abs=0.05)
    assert x.max() == pytest.approx(tw.drive(tiny.MUMBLES), abs=0.05)
    assert any(label.startswith("L1/F3") for label in labels(figure))


def test_the_map_puts_each_controller_at_its_layer_and_trigger(searched, planted):
    ax, _ = tw.plot.controllers(searched).axes
    (points,) = (own for own in ax.collections if own.get_array() is not None and len(own.get_array()))
    assert points.get_offsets().tolist() == [[0, pytest.approx(tw.drive(tiny.SHOUTS), abs=0.03)]]
    with pytest.raises(ValueError, match="None of these windows is open"):
        tw.plot.controllers(tw.find_windows(planted, "L1/F3", shouting()))


def test_the_triangle_is_shaded_to_the_end_of_control_and_not_to_the_ceiling(planted, shouted):
    table = shouted.to_frame()
    fading = tw.windows(tw.Sweep(table.assign(hit=table.hit & (table.g < 0.6)), shouted.meta, **shouted.tables))
    row = fading.best().iloc[0]
    (shade,) = tw.plot.geometry(tw.write_geometry(planted, shouting(), CONTROLLER, windows=fading)).axes[0].patches
    assert shade.get_xy()[:, 1].max() == pytest.approx(tw.dose_at(row.control_end))
    assert row.control_end < row.ceiling - 0.1
