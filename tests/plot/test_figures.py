"""Figures, and pages in a real browser."""

import cProfile
import shutil

import matplotlib
import pandas as pd
import pytest
import tiny
from matplotlib.figure import Figure
from tiny import CONTROLLER, shouting

import tl_window as tw

HOSTILE = "</script><img src=x onerror=alert(1)> <think> $x_$ 你好 \ufffd <!--<script>"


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


@pytest.fixture(scope="module")
def visit():
    """Opens a file in headless Chromium, and gives the page; any error, dialog or request fails the test."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])

        def open_page(path):
            page, faults = browser.new_page(offline=True), []
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on(
                "request",
                lambda request: (
                    request.url == path.as_uri() or request.url.startswith("data:") or faults.append(request.url)
                ),
            )
            page.on("pageerror", lambda error: faults.append(error))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.goto(path.as_uri(), wait_until="networkidle")
            assert not faults
            return page

        yield open_page


@pytest.fixture(scope="module")
def hostile(shouted):
    table = shouted.to_frame().assign(reply=HOSTILE, cuts=[[9, 20, len(HOSTILE)]] * len(shouted))
    meta = shouted.meta | {"behavior": shouted.meta["behavior"] | {"name": HOSTILE}}
    return tw.windows(tw.Sweep(table, meta, **shouted.tables))


def test_the_report_draws_offline_and_shows_hostile_text_as_text(visit, hostile, tmp_path):
    tw.plot.report(hostile, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert HOSTILE in page.inner_text("tr.controlled") and HOSTILE in page.inner_text("h1")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True]


def test_token_views_draw_offline_and_show_hostile_text_as_text(visit, hostile, planted, tmp_path):
    views = [
        tw.plot.tokens(hostile),
        tw.plot.tokens(planted, CONTROLLER, HOSTILE),
        tw.plot.tokens(planted, tw.Dose(CONTROLLER, 0.5), HOSTILE),
    ]
    for view in views:
        view.save(tmp_path / "view.html")
        page = visit(tmp_path / "view.html")
        assert HOSTILE in page.text_content(".tl-window-tokens").replace("\xa0", " ")
        assert page.locator("[data-tokens] span").count() > 20 and page.locator("img").count() == 0


def test_a_card_draws_offline_and_shows_hostile_text_as_text(visit, planted, tmp_path):
    card = tw.describe(planted, CONTROLLER, ["<img src=x>!"])
    card.tables["promoted"]["token"] = card.tables["replies"]["reply"] = "<img src=x>"
    card.to_html(tmp_path / "card.html")
    page = visit(tmp_path / "card.html")
    assert page.text_content(".tl-window-card").replace("\xa0", " ").count("<img src=x>") > 30
    assert page.locator("[data-tokens] span").count() > 10 and page.locator("img").count() == 0


def test_bars_are_labelled_by_whatever_columns_name_the_conditions(planted):
    stacked = tw.stack(planted, [tw.Dose(CONTROLLER, 0.5)], shouting())
    renamed = tw.Result(stacked.to_frame().rename(columns={"k": "start"}), stacked.settings)
    (ax,) = tw.plot.rates(renamed).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["start = 0", "start = 1, L0/F5"]
    assert [bar.get_width() for bar in ax.patches] == [0, 1]


def test_a_reports_work_for_one_controller_does_not_grow_with_the_other_targets(planted, tmp_path):
    found = tw.find_windows(planted, [tiny.CONTROLLER, "L1/F3"], tiny.shouting())

    def calls(n_open, n_closed):
        def copies(table):
            sources = [str(tiny.CONTROLLER)] * n_open + ["L1/F3"] * n_closed
            return pd.concat(table[table.target == own].assign(target=f"L0/F{i}") for i, own in enumerate(sources))

        tables = found.tables | {name: copies(found.tables[name]) for name in ("replies", "targets")}
        result = tw.Windows(copies(found.to_frame()), found.meta, **tables)
        with cProfile.Profile() as profile:
            tw.plot.report(result, tmp_path / "report.html")
        return sum(entry.callcount for entry in profile.getstats())

    calls(1, 0)  # fills the caches
    assert calls(2, 100) - calls(1, 100) < 1.2 * (calls(2, 0) - calls(1, 0))
