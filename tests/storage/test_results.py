"""Results on disk, on screen and in a spreadsheet."""

import csv
import json
import pickle
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest
from checks import assert_same
from hypothesis import given, strategies as st
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.core.settings import Settings
from tl_window.storage import files

prompts = st.text() | st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}), min_size=1)


rows = st.tuples(prompts, st.text(), st.floats(), st.none() | st.booleans(), st.lists(st.integers(0, 99)))


@given(st.lists(rows, min_size=1, max_size=6), st.dictionaries(st.text(), st.text() | st.integers() | st.none()))
def test_any_result_reads_back_whole(tmp_path_factory, rows, meta):
    table = pd.DataFrame(rows, columns=["prompt", "reply", "g", "hit", "cuts"]).astype({"hit": "boolean"})
    path, result = tmp_path_factory.getbasetemp() / "any.parquet", tw.Sweep(table, meta, baseline=table[:1])
    result.save(path)
    assert_same(tw.read(path), result)


@pytest.mark.thorough
def test_a_saved_sweep_is_plain_parquet_and_needs_no_model(shouted, tmp_path):
    shouted.save(tmp_path / "s.parquet")
    assert pd.read_parquet(tmp_path / "s.parquet").reply.tolist() == shouted.to_frame().reply.tolist()
    header = json.loads(pq.read_metadata(tmp_path / "s.parquet").metadata[b"tl_window"])
    assert header["format"] == 2 and {"model", "versions", "calibration", "criteria", "behavior", "engine"} <= set(
        header["meta"]
    )
    assert_same(pickle.loads(pickle.dumps(shouted)), shouted)
    code = (
        "import sys, tl_window as tw; s = tw.read(sys.argv[1]).rescore(lambda p, r: r.isupper()); tw.plot.window(s); "
    )
    code += "print(tw.windows(s).controllers, 'transformers' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "s.parquet"], text=True)
        == f"['{CONTROLLER}'] False\n"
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


def test_settings_are_frozen_and_meta_steers_nothing(planted):
    sweep = tw.sweep(planted, CONTROLLER, shouting(), [0.5])
    sweep.meta["behavior"]["level"], sweep.meta["criteria"]["coherent_share"] = 2, 2
    assert tw.windows(sweep).controllers == [str(CONTROLLER)]
    with pytest.raises(AttributeError):
        sweep.settings.behavior.level = 2
    assert Settings.from_meta(sweep.settings.to_meta()).to_meta() == sweep.settings.to_meta()


def test_a_newer_format_is_refused_by_name(shouted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 99)
        shouted.save(tmp_path / "s")
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade"):
        tw.read(tmp_path / "s")


def test_a_new_result_can_take_neither_anothers_kind_nor_a_settings_name(shouted):
    with pytest.raises(TypeError, match="already saved as 'Sweep'"):

        class Mine(tw.Result, kind="Sweep"):
            pass

    for name in set(shouted.meta) - set(shouted.settings.details):
        with pytest.raises(ValueError, match="another name"):
            shouted.settings.with_details(**{name: "mine"})
