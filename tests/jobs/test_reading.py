"""What earlier releases stored still opens, whole."""

import base64
import json
import shutil
from io import BytesIO

import pandas as pd
import pyarrow.parquet as pq
import pytest
import tiny
from checks import DATA, assert_same, counting
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.storage.result import KINDS

FORMAT_1 = DATA / "format-1"
HEADINGS = json.loads((FORMAT_1 / "headings.json").read_text(encoding="utf-8"))


def plain_read(data):
    """A file's table and header, by docs/format.md and none of our code."""
    header = json.loads(pq.read_metadata(BytesIO(data)).metadata[b"tl_window"])
    table = pd.read_parquet(BytesIO(data))
    return table.assign(**{name: table[name].map(json.loads) for name in header["json_columns"]}), header


def old_records(folder):
    parts = pd.concat(map(pd.read_parquet, folder.glob("parts/*.parquet")))
    return dict(zip(parts.key, map(json.loads, parts.record), strict=True))


@pytest.mark.parametrize("kind", HEADINGS)
def test_each_kind_of_format_1_result_opens_whole_and_draws(kind, tmp_path):
    path = FORMAT_1 / "results" / f"{kind}.parquet"
    result, (table, header) = tw.read(path), plain_read(path.read_bytes())
    assert (KINDS[kind], result.meta, list(result.tables)) == (type(result), header["meta"], list(header["tables"]))
    assert repr(result).splitlines()[0] == HEADINGS[kind]
    pd.testing.assert_frame_equal(result.to_frame(), table, check_dtype=False)
    for name, text in header["tables"].items():
        pd.testing.assert_frame_equal(result.tables[name], plain_read(base64.b64decode(text))[0], check_dtype=False)
    result.save(tmp_path / "again")
    assert_same(tw.read(tmp_path / "again"), result)
    if kind not in ("Scores", "Attribution", "Ceilings"):
        assert any(axes.has_data() for axes in tw.plot.figure(result).axes)


def test_a_real_models_format_1_windows_are_found_again_from_their_replies(tmp_path):
    found = tw.read(FORMAT_1 / "smollm2-windows.parquet")
    again = tw.windows(found.sweep.rescore(tw.behaviors.operator().detect)).ranked()
    columns = ["target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak", "g"]
    pd.testing.assert_frame_equal(again.to_frame()[columns], found.to_frame()[columns])
    assert again.controllers == ["L21/F2122"]
    tw.plot.report(found, tmp_path / "report.html")
    assert "2 + 7 = 14" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["format-1/sweep", "format-1/discover", "format-2/sweep", "format-2/unfinished-sweep"])
def test_a_stored_run_can_be_rescored_and_plotted(name):
    result = tw.read(DATA / name)
    sweep = (result.sweep if isinstance(result, tw.Windows) else result).rescore(tiny.shouts, gate="paper")
    assert tw.windows(sweep).controllers == [str(CONTROLLER)]
    assert len(tw.plot.window(sweep, CONTROLLER).axes[0].patches) == 1


@pytest.mark.parametrize("name", ["unfinished-sweep", "unfinished-discover", "unfinished-scan"])
def test_an_unfinished_format_1_folder_gives_every_record(name):
    records, sweep = old_records(FORMAT_1 / name), tw.read(FORMAT_1 / name)
    rows = pd.concat([sweep.tables["baseline"].assign(target="None"), sweep.to_frame()]).itertuples()
    replies = {
        f"{row.target}|{row.g}|{row.prompt_index}": (row.reply, row.coherent, row.stop, row.cuts) for row in rows
    }
    assert replies == {k: (r["reply"], r["coherent"], r["stop"], r["cuts"]) for k, r in records.items() if "reply" in r}
    scanned = sweep.tables.get("scanned", pd.DataFrame(columns=["target", "score"]))
    assert dict(zip(scanned.target, scanned.score, strict=True)) == {
        k: r["score"] for k, r in records.items() if "score" in r
    }


def sweep_as_stored(subject, out):
    with counting(subject) as ran:
        targets = [CONTROLLER, tw.Direction(0, tiny.planted().vector(CONTROLLER), "seed")]
        result = tw.sweep(subject, targets, shouting(), [0, 0.2, 0.5], out=out)
    return result, ran["rollout"]


@pytest.mark.parametrize(("version", "replayed"), [("format-1", 4), ("format-2", 0)])
def test_a_stored_folder_resumes_with_what_it_lacks(planted, tmp_path, version, replayed):
    folder = shutil.copytree(DATA / version / "unfinished-sweep", tmp_path / "run")
    resumed, generated = sweep_as_stored(planted, folder)
    assert generated == 12 + replayed
    assert_same(resumed, sweep_as_stored(planted, None)[0])
    assert sweep_as_stored(planted, folder)[1] == 0


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["discover", "unfinished-scan"])
def test_building_on_a_format_1_folder_keeps_all_that_it_held(planted, tmp_path, name):
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / "run")
    assert_same(tw.discover(planted, shouting(), 2, out=folder), tw.discover(planted, shouting(), 2))
    assert_same(tw.read(folder / "earlier" / "1"), tw.read(FORMAT_1 / name))


def test_format_1_replies_are_run_again_after_a_change_that_its_digest_misses(tmp_path):
    folder, plain = shutil.copytree(FORMAT_1 / "unfinished-sweep", tmp_path / "run"), tiny.planted_plain()
    with pytest.raises(ValueError, match="weights changed"):
        sweep_as_stored(tw.calibrate(tiny.bridge(tiny.planted_plain().half(), tiny.tokenizer(None))), folder)
    plain.model.layers[1].mlp.down_proj.weight[:, 0] = 0
    resumed, _ = sweep_as_stored(tw.calibrate(tiny.bridge(plain, tiny.tokenizer(None))), folder)
    assert not resumed.to_frame().hit.any()


def test_format_1_replies_are_run_again_if_one_prompt_now_has_other_ids(planted, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "unfinished-sweep", tmp_path / "run")
    run = folder / "run.json"
    run.write_text(run.read_text().replace('"say a"', '"<s>say z"'))
    resumed = tw.sweep(planted, CONTROLLER, shouting(prompts=["<s>say z"]), [0.5], out=folder)
    assert resumed.to_frame().reply[0].startswith("ABC")
