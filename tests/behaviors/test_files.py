"""Prompts and behaviours from files."""

import json

import pandas as pd
import pytest
from hypothesis import given, strategies as st

import tl_window as tw

PROMPTS = ["Hello, world", 'Say "ça"; 你好', "NA", "007"]
ASKED = [{"role": "user", "content": "Why?"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "Because"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '\ufeffHello, world\r\n\r\nSay "ça"; 你好 \r\nNA\r\n007'),
        ("p.csv", 'prompt\n"Hello, world"\n"Say ""ça""; 你好"\nNA\n007\n'),
        ("p.CSV", '\ufeff\r\nID;Prompt \r\n1;Hello, world\r\n;\r\n2;"Say ""ça""; 你好"\r\n3;NA\r\n4;007\r\n\r\n'),
        ("p.tsv", 'prompt\tnote\nHello, world\tx\n"Say ""ça""; 你好"\t\nNA\n007\t\n'),
        ("p.tsv", 'prompt\nHello, world\nSay "ça"; 你好\nNA\n007\n'),
        ("p.csv", 'sep=;\nprompt\nHello, world\n"Say ""ça""; 你好"\nNA\n007\n'),
        ("p.csv", 'My prompts, "v2"\n\nid,prompt\n1,"Hello, world"\n2,"Say ""ça""; 你好"\nid,prompt\n3,NA\n4,007\n'),
        ("p.json", pd.DataFrame({"prompt": PROMPTS, "id": 1}).to_json()),
        ("p.json", json.dumps({"prompt": PROMPTS})),
        ("p.json", json.dumps({"name": "mine", "prompts": PROMPTS})),
        ("p.json", json.dumps(["", *PROMPTS], indent=1)),
        ("p.json", json.dumps({"version": 2, "data": [{"prompt": prompt, "id": 1} for prompt in PROMPTS]})),
        (
            "p.jsonl",
            '\ufeff"Hello, world"\r\n\r\n{"Prompt": "Say \\"ça\\"; 你好"}\r\n{"prompt": "NA", "id": 3}\r\n"007"',
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_as_people_save_it_gives_the_clean_prompts(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes((text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding))
    assert tw.read_prompts(tmp_path / name) == PROMPTS


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
}
texts = st.text(" ,;\"'\n\\aé你0", min_size=1, max_size=8).filter(str.strip)


@pytest.mark.parametrize("kind", WRITERS)
@given(st.lists(texts, min_size=1, max_size=4))
def test_what_pandas_writes_is_read_back(tmp_path_factory, kind, prompts):
    path = tmp_path_factory.mktemp("table") / f"p.{kind}"
    WRITERS[kind](pd.DataFrame({"id": range(len(prompts)), "Question": prompts, "note": "x"}), path)
    is_exact = kind not in ("csv", "xlsx")
    assert tw.read_prompts(path, "question") == [prompt if is_exact else prompt.strip() for prompt in prompts]


def test_a_tab_separated_prompt_keeps_its_commas(tmp_path):
    (tmp_path / "p.tsv").write_text("prompt\nOnce upon a time,\n")
    assert tw.read_prompts(tmp_path / "p.tsv") == ["Once upon a time,"]


SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because"}]


@pytest.mark.parametrize("kind", ["json", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "column", "prompt"),
    [
        ({"id": "a", "conversations": SHAREGPT}, {}, ASKED),
        ({"conversations": [*SHAREGPT, SHAREGPT[0]]}, {}, ANSWERED + ASKED),
        ({"conversations": SHAREGPT, "system": "Be brief."}, {}, [{"role": "system", "content": "Be brief."}, *ASKED]),
        ({"messages": ANSWERED}, {}, ANSWERED),
        ({"messages": ANSWERED, "question": "How?"}, {"column": "question"}, "How?"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, {}, "Add.\n\n1 2"),
        ({"instruction": "Add.", "input": "1 2"}, {"column": "instruction"}, "Add.\n\n1 2"),
        ({"instruction": "Sing.", "input": "", "output": "La"}, {}, "Sing."),
        ({"instruction": "Square.", "input": 12}, {}, "Square.\n\n12"),
        ({"instruction": "Why?", "history": [["Why?", "Because"]]}, {}, ANSWERED + ASKED),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}, {}, ASKED),
        ({"prompt": "def f():\n"}, {}, "def f():\n"),
    ],
)
def test_a_data_sets_record_gives_its_prompt(tmp_path, kind, record, column, prompt):
    WRITERS[kind](pd.DataFrame([record]), tmp_path / f"p.{kind}")
    assert tw.read_prompts(tmp_path / f"p.{kind}", **column) == [prompt]


def test_chats_in_a_table_and_a_table_in_a_text_file_are_read_back(tmp_path):
    pd.DataFrame({"prompt": [ANSWERED, json.dumps(ASKED)], "id": 1}).to_csv(
        tmp_path / "p.txt", sep="\t", encoding="utf-16"
    )
    assert tw.read_prompts(tmp_path / "p.txt", "prompt") == [ANSWERED, ASKED]


def test_one_of_a_json_objects_arrays_is_chosen_by_its_key(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps({"train": [{"prompt": "a"}], "test": ["b"]}))
    assert [tw.read_prompts(tmp_path / "p.json", key) for key in ("train", "test")] == [["a"], ["b"]]


def test_a_workbook_names_what_is_ambiguous_in_it(tmp_path):
    with pd.ExcelWriter(tmp_path / "p.xlsx") as workbook:
        pd.DataFrame().to_excel(workbook, sheet_name="blank")
        pd.DataFrame({"prompt": ["a"], "question": ["b"]}).to_excel(workbook, sheet_name="train")
        pd.DataFrame({"prompt": ["c", pd.Timestamp("2020-03-04")]}).to_excel(workbook, sheet_name="test", startrow=3)
    assert [tw.read_prompts(tmp_path / "p.xlsx", **how) for how in ({"sheet": "train"}, {"column": "question"})] == [
        ["a"],
        ["b"],
    ]
    with pytest.raises(ValueError, match='Choose one with sheet="train"'):
        tw.read_prompts(tmp_path / "p.xlsx")
    with pytest.raises(ValueError, match=r"row 6: .* a number or a date"):
        tw.read_prompts(tmp_path / "p.xlsx", sheet="test")


def test_a_behaviour_file_names_the_columns_of_its_files(tmp_path):
    (tmp_path / "p.csv").write_text("question,loud,quiet\nWhy?,A!,a\n")
    (tmp_path / "b.toml").write_text('prompts = "p.csv"')
    with pytest.raises(ValueError, match='Name the column with column = "NAME"'):
        tw.read_behavior(tmp_path / "b.toml")
    sides = 'with_it = { file = "p.csv", column = "loud" }\nwithout_it = { file = "p.csv", column = "quiet" }'
    (tmp_path / "b.toml").write_text(f'prompts = "p.csv"\ncolumn = "question"\n[contrast]\n{sides}')
    behavior = tw.read_behavior(tmp_path / "b.toml")
    assert (behavior.prompts, behavior.contrast) == (["Why?"], (["A!"], ["a"]))


def test_a_regular_expression_cannot_hang():
    reply = "A computer is an electronic device that stores and processes data " * 3 + "? No."
    assert not tw.behaviors.matching(r"^(\w+\s?)+\?$")("a", reply)
    with pytest.raises(ValueError, match="took over 1 s on one reply"):
        tw.behaviors.matching(r"^(\w|\w\w|\s)+\?$")("a", reply)


def test_quoted_line_breaks_and_chat_messages_are_kept(tmp_path):
    (tmp_path / "p.csv").write_bytes(b'prompt\r\n"one\r\n\r\ntwo"\r\n')
    (tmp_path / "p.jsonl").write_text('{"messages": [{"role": "user", "content": "a\u2028b"}]}', encoding="utf-8")
    assert tw.read_prompts(tmp_path / "p.csv") == ["one\n\ntwo"]
    assert tw.read_prompts(tmp_path / "p.jsonl") == [[{"role": "user", "content": "a\u2028b"}]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("p.txt", "Привет, мир".encode("utf-16-le"), "line 1: there is a NUL"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.csv", b"question\nWhy?\n", 'line 1: .* no column "prompt"'),
        ("p.csv", b"question,kind\nSing.,instruction\nWhy?,query\n", 'line 1: .* no column "prompt"'),
        ("p.csv", b"prompt\nok\nHello, world\n", "line 3: there are 2 cells"),
        ("p.csv", b'prompt\nok\n"never closed\nmore\n', "line 3: unexpected end"),
        ("p.csv", b"id,prompt\n1,\n", "line 2: .* cell is empty"),
        ("p.jsonl", b'"a"\n{"prompt": }\n', "line 2: this is not JSON"),
        ("p.jsonl", b'{"prompt": 3}\n', "line 1 is 3"),
        ("p.csv", b"prompt\nOnce upon a time,\n", "line 2: there are 2 cells"),
        ("p.tsv", b'prompt\n"Hello\nsecond\nthird"\n', "line 2: a cell opens with a double quote"),
        ("p.tsv", b'id\tprompt\n1\t"Hello\n2\tsaid she"\n', "line 2: a cell opens with a double quote"),
        ("p.tsv", b'prompt\n"Hello," she said\n', "line 2: .* Put a cell that opens with a double quote"),
        ("p.json", b'[\n"a",\n]', "line [23]: this is not JSON"),
        ("p.json", b'[{"q": "a", "id": 1}]', r"item 1 has no .* among \['q', 'id'\].* column="),
        ("p.jsonl", json.dumps({"prompt": "Why?", "messages": ANSWERED}).encode(), "line 1 has both"),
        ("p.json", b'{"text": "Hi", "tags": ["x"]}', "one object, with the keys"),
        ("p.json", pd.DataFrame({"prompt": ["a"]}).to_json(orient="split").encode(), 'orient="records"'),
        ("p.csv", b"text\nHi\nconversation\nYo\n", 'line 1: .* no column "prompt"'),
        ("p.xlsx", b"", "not a workbook"),
        ("p.parquet", b"PAR1", "not whole Parquet"),
        ("p.docx", b"", "Save them as .txt"),
        ("p.txt", b"a\n" * 100_001, "limit of 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause_and_the_line(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        tw.read_prompts(tmp_path / name)


def test_a_behaviour_file_finds_its_prompt_files_beside_it(tmp_path):
    (tmp_path / "sums.txt").write_text("3+4=\n5+6=\n")
    text = '\ufeffprompts = "sums.txt"\r\ndetector = "operator"\r\nsystem = "Be brief."\r\n'
    text += '[contrast]\r\nwith_it = ["2*3="]\r\nwithout_it = ["2+3="]'
    (tmp_path / "times.toml").write_bytes(text.encode())
    behavior = tw.read_behavior(tmp_path / "times.toml")
    assert (behavior.name, behavior.prompts, behavior.contrast, behavior.system) == (
        "times",
        ["3+4=", "5+6="],
        (["2*3="], ["2+3="]),
        "Be brief.",
    )
    assert behavior.detect("3+4=", "12")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('prompts = ["a.txt"]', "are files, but a list holds the prompts themselves"),
        ('prompts = ["a"]\nhorizn = 3', "horizn: extra inputs"),
        ('prompts = ["a"]\nregex = "("', "not a regular expression"),
        ('prompts = ["a"]\nregex = "a"\ndetector = "json"', "Keep one"),
        ('prompts = ["a"]\nregex = "\\b[A-Z]+\\b"', "backspace.* single quotes"),
        ('prompts = ["a"]\nregex = "\\d+"', "line 2.* single quotes"),
        ('prompts = ["a"]\nhorizon =', "line 2|end of document"),
    ],
)
def test_a_bad_behaviour_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "b.toml").write_text(text)
    (tmp_path / "a.txt").write_text("Why?")
    with pytest.raises(ValueError, match=message):
        tw.read_behavior(tmp_path / "b.toml")
