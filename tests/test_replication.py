"""The replication command runs, on tiny models shaped like the paper's."""

import importlib
import re
from pathlib import Path

import pytest
import tiny
import transformers as hf


@pytest.fixture
def replicate(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module("replicate")


@pytest.mark.parametrize(
    ("name", "family", "layers", "width", "row"),
    [
        ("Qwen3-4B", "qwen3", 26, 348, "language:zh +L25/F347 +0.32 +0.84"),
        ("Qwen3.5-2B", "qwen3_5", 17, 4781, "operator +L16/F2493 +0.31 +0.84"),
        ("Llama-3.1-8B", "llama", 20, 13313, "operator +L19/F13312 +0.35 +0.84"),
    ],
)
def test_published_gates_are_printed_beside_a_verdict(replicate, name, family, layers, width, row, tmp_path, capsys):
    config = tiny.CONFIGS[family]()
    config.num_hidden_layers, config.intermediate_size, config.hidden_size = layers, width, 8
    if hasattr(config, "layer_types"):
        config.layer_types = (config.layer_types * layers)[:layers]
    model = hf.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = list(range(260))  # every reply is empty, which keeps the test short
    model.save_pretrained(tmp_path / name)
    tiny.tokenizer().save_pretrained(tmp_path / name)
    replicate.main([str(tmp_path / name), "--only", "gates"])
    assert re.search(f"{row} +1 +collapsed-at-baseline", capsys.readouterr().out)


def test_each_claim_is_measured_on_the_planted_model(replicate, planted, shouted, capsys):
    replicate.ceiling_claims(planted, fitted=3, held_out=2)
    replicate.gate_claims(planted, tiny.shouting(), replicate.tw.windows(shouted), controls=2)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("here: 0.9", "ceiling MAE", "0 of 2 matched", "held 1.00, released 0.00"))
