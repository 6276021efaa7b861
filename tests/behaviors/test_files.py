"""Prompts and behaviours from files."""

import pytest

import tl_window as tw

PROMPTS = ["Hello, world", 'Say "ça"; 你好', "NA", "007"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '\ufeffHello, world\r\n\r\nSay "ça"; 你好 \r\nNA\r\n007'),
        ("p.csv", 'prompt\n"Hello, world"\n"Say ""ça""; 你好"\nNA\n007\n'),
        ("p.CSV", '\ufeff\r\nID;Prompt \r\n1;Hello, world\r\n;\r\n2;"Say ""ça""; 你好"\r\n3;NA\r\n4;007\r\n\r\n'),
        ("p.tsv", 'prompt\tnote\nHello, world\tx\n"Say ""ça""; 你好"\t\nNA\n007\t\n'),
        (
            "p.jsonl",
            '\ufeff"Hello, world"\r\n\r\n{"Prompt": "Say \\"ça\\"; 你好"}\r\n{"prompt": "NA", "id": 3}\r\n"007"',
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert tw.read_prompts(tmp_path / name) == PROMPTS


def test_quoted_line_breaks_and_chat_messages_are_kept(tmp_path):
    (tmp_path / "p.csv").write_bytes(b'prompt\r\n"one\r\n\r\ntwo"\r\n')
    (tmp_path / "p.jsonl").write_text('{"messages": [{"role": "user", "content": "a\u2028b"}]}', encoding="utf-8")
    assert tw.read_prompts(tmp_path / "p.csv") == ["one\n\ntwo"]
    assert tw.read_prompts(tmp_path / "p.jsonl") == [[{"role": "user", "content": "a\u2028b"}]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "UTF-16"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.csv", b"question\nWhy?\n", 'line 1: .* no column "prompt"'),
        ("p.csv", b"prompt\nok\nHello, world\n", "line 3: there are 2 cells"),
        ("p.csv", b'prompt\nok\n"never closed\nmore\n', "line 3: unexpected end"),
        ("p.csv", b"id,prompt\n1,\n", "line 2: .* cell is empty"),
        ("p.jsonl", b'"a"\n{"prompt": }\n', "line 2: this is not JSON"),
        ("p.jsonl", b'{"prompt": 3}\n', "line 1 is 3"),
        ("p.xlsx", b"", "Save them as .txt"),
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
        ('prompts = ["a"]\nhorizn = 3', "horizn: extra inputs"),
        ('prompts = ["a"]\nregex = "("', "not a regular expression"),
        ('prompts = ["a"]\nregex = "a"\ndetector = "json"', "Keep one"),
        ('prompts = ["a"]\nhorizon =', "line 2|end of document"),
    ],
)
def test_a_bad_behaviour_file_names_its_fault(tmp_path, text, message):
    (tmp_path / "b.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        tw.read_behavior(tmp_path / "b.toml")
