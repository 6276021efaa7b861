"""The replication command runs, on the planted model and on tiny ones shaped like the paper's."""

import importlib
import re
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf

import tl_window as tw


@pytest.fixture
def replicate(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module("replicate")


@pytest.mark.thorough
def test_a_published_controller_is_printed_beside_its_measured_edges(replicate, planted_folder, monkeypatch, capsys):
    published = [("shouting", "L0/F5", 0.11, 0.22), ("shouting", "L1/F3", 0.33, 0.44)]
    monkeypatch.setattr(replicate, "PUBLISHED", {planted_folder.name: published})
    monkeypatch.setattr(tw.behaviors, "named", lambda name: tiny.shouting())
    replicate.main([str(planted_folder), "--only", "gates", "--controls", "2"])
    printed = capsys.readouterr().out
    edges = re.search(r"L0/F5 +0.11 +0.22 +1 +open +(\S+) +(\S+)", printed).groups()
    assert list(map(float, edges)) == pytest.approx(tw.drive([tiny.SHOUTS, tiny.MUMBLES]), abs=0.03)
    assert re.search(r"L1/F3 +0.33 +0.44 +1 +decoupled +NaN", printed)
    assert all(text in printed for text in ("0 of 2 matched", "held 1.00, released 0.00", "K = 1 (L0/F5) 1.00"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "family", "neuron"),
    [
        ("Qwen3-4B", "qwen3", "L25/F347"),
        ("Qwen3.5-2B", "qwen3_5", "L16/F2493"),
        ("Llama-3.1-8B", "llama", "L19/F13312"),
    ],
)
def test_the_papers_neurons_are_dosed_on_a_model_of_their_family(
    replicate, name, family, neuron, tmp_path, monkeypatch
):
    config, (layer, index) = tiny.CONFIGS[family](), map(int, re.findall(r"\d+", neuron))
    config.num_hidden_layers, config.intermediate_size, config.hidden_size = layer + 1, index + 1, 8
    if hasattr(config, "layer_types"):
        config.layer_types = (config.layer_types * layer)[: layer + 1]
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / name)
    tiny.tokenizer().save_pretrained(tmp_path / name)
    measured = []
    # A random model says nothing coherent, so its replies are taken as they come.
    monkeypatch.setattr(tw, "find_windows", partial(tw.find_windows, gate=lambda prompt, reply: True))
    monkeypatch.setattr(tw.behaviors, "named", lambda name: tw.Behavior("Hi", lambda prompt, reply: False, horizon=2))
    monkeypatch.setattr(replicate, "PUBLISHED", {name: replicate.PUBLISHED[name][:1]})
    monkeypatch.setattr(replicate, "controller_claims", lambda subject, behavior, found, n: measured.append(found))
    replicate.main([str(tmp_path / name), "--only", "gates"])
    replies = measured[0].sweep.to_frame()
    assert set(replies.target) == {neuron} and replies.reply.nunique() > 2 and replies.cosine.max() > 0.8


def test_without_a_norm_after_the_mlp_a_neuron_drives_as_far_as_injection(replicate, planted, capsys):
    replicate.drive_claims(planted)
    assert re.findall(r"highest cosine.*here: (\S+)", capsys.readouterr().out) == ["1.00"]


@pytest.mark.thorough
def test_the_ceiling_claims_give_the_planted_collapse_dose(replicate, planted, capsys):
    replicate.ceiling_claims(planted, fitted=3, held_out=2)
    printed = capsys.readouterr().out
    m_star, error = (re.search(rf"{claim}.*here: (\S+?),? ", printed)[1] for claim in (r"m\*", "other neurons"))
    assert float(m_star) == pytest.approx(tiny.MUMBLES, abs=0.06) and float(error) < 0.03
