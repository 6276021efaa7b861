"""The report, token views and cards, in a real browser."""

import cProfile
import shutil

import pandas as pd
import pytest
import tiny
from tiny import CONTROLLER, shouting

import tl_window as tw

HOSTILE = "</script><img src=x onerror=alert(1)> <think> $x_$ 你好 \ufffd <!--<script>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a file, and gives the page. Any error, dialog or request until the test ends fails it."""
    page, faults = browser.new_page(offline=True), []

    def note_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")) and request.url != "data:,":
            faults.append(request.url)

    def open_page(path):
        page.goto(path.as_uri())
        return page

    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", note_request)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    yield open_page
    page.wait_for_load_state("networkidle")
    page.close()
    assert not faults


@pytest.fixture
def report_of(visit, tmp_path):
    def open_report(result, **options):
        tw.plot.report(result, tmp_path / "report.html", **options)
        return visit(tmp_path / "report.html")

    return open_report


@pytest.fixture(scope="module")
def hostile(shouted):
    def with_text(table):
        return table.assign(reply=HOSTILE, cuts=[[9, 20, len(HOSTILE)]] * len(table))

    prompts = [f"{HOSTILE} {number}" for number in range(12)]
    meta = shouted.meta | {"behavior": shouted.meta["behavior"] | {"name": HOSTILE, "prompts": prompts}}
    tables = shouted.tables | {"baseline": with_text(shouted.tables["baseline"])}
    return tw.windows(tw.Sweep(with_text(shouted.to_frame()), meta, **tables))


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_the_slider_shows_every_prompts_own_reply_at_each_dose_beside_the_undosed_one(report_of, planted, shouted):
    page, prompts = report_of(tw.windows(shouted)), shouting().prompts
    page.focus("#dose")
    page.keyboard.press("Home")
    assert texts(page, "#replies .prompt") == prompts and not texts(page, ".dosed")
    for g in [g for g in tw.ladder() if g > 0]:
        page.keyboard.press("ArrowRight")
        state = "no hit" if g < tiny.SHOUTS else "hit" if g < tiny.MUMBLES else "collapsed"
        assert f"g = +{g:.2f}" in page.text_content("#at-dose")
        assert texts(page, ".dosed .text") == tw.generate(planted, prompts, tw.Dose(CONTROLLER, g), shouting().horizon)
        assert [own.removesuffix(", on topic") for own in texts(page, ".dosed .state")] == [state] * len(prompts)
    assert texts(page, ".undosed .text") == tw.generate(planted, prompts, horizon=shouting().horizon)


def test_a_discoverys_report_has_its_funnel_its_controls_and_the_controllers_card(visit, planted, tmp_path):
    found = tw.discover(planted, shouting(detect=lambda prompt, reply: reply[:1].isupper()), out=tmp_path)
    page = visit(tmp_path / "report.html")
    assert texts(page, "#funnel li")[0] == "16 neurons" and texts(page, "#funnel li")[-1] == "1 controllers"
    assert texts(page, "#controls .reply .text") == list(found.tables["control_replies"].reply)
    assert "hit in 0 of 12" in page.text_content("#controls-note")
    assert "+v promotes" in page.text_content("#card") and "g = +0.50" in page.text_content("#card")

    page.locator("#dose").fill("1")
    assert "3 of 12 prompts were run" in page.text_content("#at-dose")
    assert texts(page, ".dosed .note") == ["not run at this dose"] * 9
    page.locator("#controls-note button").press("Enter")
    assert "12 of 12 replies hit" in page.text_content("#at-dose")


def test_with_the_subject_a_hit_that_ignores_its_prompt_is_marked_off_topic(report_of, planted, shouted):
    table = shouted.to_frame()
    table.loc[table.hit & (table.prompt_index == 0), "reply"] = "zzzz"
    table.loc[table.hit & (table.prompt_index == 1), "reply"] = shouted.tables["baseline"].reply[1]
    page = report_of(tw.windows(tw.Sweep(table, shouted.meta, **shouted.tables)), subject=planted)
    page.locator("#dose").press("ArrowRight")  # away from the peak, where every window is read for its topic
    assert texts(page, ".dosed .state")[:2] == ["hit, off topic", "hit, on topic"]


def test_a_run_that_opens_nothing_shows_its_closed_branches_replies(report_of, planted):
    found = tw.find_windows(planted, "L1/F3", shouting())
    page = report_of(found)
    page.locator("[data-branch]").last.press("Enter")
    page.keyboard.press("End")
    last = found.replies("L1/F3", g=-100)
    assert texts(page, ".dosed .text") == list(last.reply) and page.input_value("#branch") == "1"


@pytest.mark.parametrize("hits", [False, True], ids=["no branch", "already present"])
def test_a_run_with_nothing_dosed_shows_the_undosed_replies(visit, planted, tmp_path, hits):
    found = tw.discover(planted, shouting(detect=lambda prompt, reply: hits), out=tmp_path)
    assert texts(visit(tmp_path / "report.html"), ".undosed .text") == list(found.tables["baseline"].reply)


@pytest.mark.thorough
def test_a_report_shows_each_draw_and_the_rest_of_many_prompts_on_request(report_of, planted):
    many = shouting().but(prompts=[f"{number} a" for number in range(205)], horizon=2)
    page = report_of(
        tw.windows(tw.sweep(planted, CONTROLLER, many, 0.5, "inject", "paper", temperature=0.1, samples=2))
    )
    assert page.locator(".dosed .reply").count() == 2 * 200
    page.click("#replies button")
    assert page.locator(".dosed .reply").count() == 2 * 205


def test_the_report_shows_hostile_text_as_text_and_fits_a_narrow_screen(report_of, hostile):
    page = report_of(hostile)
    assert set(texts(page, ".reply .text")) == {HOSTILE} and HOSTILE in page.inner_text("h1")
    assert texts(page, ".prompt")[3] == f"{HOSTILE} 3" and page.locator("img").count() == 0
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_notebooks_table_opens_a_whole_reply_as_text(visit, hostile, tmp_path):
    whole = f"{HOSTILE}\n{HOSTILE} the end"
    sweep = tw.Sweep(hostile.sweep.to_frame().assign(reply=whole), hostile.meta, **hostile.sweep.tables)
    (tmp_path / "cell.html").write_text(f"<meta charset='utf-8'>{sweep._repr_html_()}", encoding="utf-8")
    page = visit(tmp_path / "cell.html")
    assert "the end" not in page.inner_text("table")
    page.locator("summary").first.click()
    assert whole in page.inner_text("table") and page.locator("img").count() == 0
    shown = tw.windows(sweep).replies(CONTROLLER, 0.5)[["prompt", "reply", "hit"]]
    assert "the end" in repr(shown) and "the end" in shown._repr_html_() and "<img" not in shown._repr_html_()


def test_token_views_draw_offline_and_show_hostile_text_as_text(visit, hostile, planted, tmp_path):
    views = [
        tw.plot.tokens(hostile),
        tw.plot.tokens(planted, CONTROLLER, HOSTILE),
        tw.plot.tokens(planted, tw.Dose(CONTROLLER, 0.5), HOSTILE),
    ]
    for view in views:
        view.save(tmp_path / "view.html")
        page = visit(tmp_path / "view.html")
        page.wait_for_selector("[data-tokens] span")
        assert HOSTILE in page.text_content(".tl-window-tokens").replace("\xa0", " ")
        assert page.locator("[data-tokens] span").count() > 20 and page.locator("img").count() == 0


def test_a_card_draws_offline_and_shows_hostile_text_as_text(visit, planted, tmp_path):
    card = tw.describe(planted, CONTROLLER, ["<img src=x>!"])
    card.tables["promoted"]["token"] = card.tables["replies"]["reply"] = "<img src=x>"
    card.to_html(tmp_path / "card.html")
    page = visit(tmp_path / "card.html")
    page.wait_for_selector("[data-tokens] span")
    assert page.text_content(".tl-window-card").replace("\xa0", " ").count("<img src=x>") > 30
    assert page.locator("[data-tokens] span").count() > 10 and page.locator("img").count() == 0


@pytest.mark.thorough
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
