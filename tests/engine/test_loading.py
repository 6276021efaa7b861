"""Models that load, and models that are refused."""

import pytest
import tiny
import torch
import transformers as hf
from tiny import PROMPTS

import tl_window as tw


def test_a_plain_transformers_model_is_told_how_to_wrap_itself():
    with pytest.raises(TypeError, match="boot_transformers"):
        tw.calibrate(tiny.plain("llama"))


def test_a_mixture_of_experts_has_no_neurons_but_takes_directions():
    subject = tw.calibrate(tiny.bridge(tiny.plain("mixtral")), tiny.PROMPTS)
    with pytest.raises(ValueError, match="mixture of experts"):
        subject.budget("L1/F0")
    dose = [tw.Dose(tw.Direction(1, torch.arange(32.0)), 0.8)]
    assert tw.generate(subject, "Hi", dose, 4) == [tiny.reference_reply(tiny.plain("mixtral"), subject, "Hi", dose, 4)]


def test_an_encoder_is_refused(tmp_path):
    encoder = hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=260, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    )
    encoder.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="decoder-only"):
        tw.load(tmp_path)
    with pytest.raises(ValueError, match="decoder-only"):
        tw.calibrate(tiny.bridge(encoder))


def test_a_model_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Could not load the model .*nowhere"):
        tw.load(tmp_path / "nowhere")


def test_a_quantised_down_projection_is_refused():
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama")), tiny.PROMPTS)
    weight = subject.model.blocks[1].mlp.out.weight.requires_grad_(False)
    weight.data = (weight * 100).to(torch.int8)
    with pytest.raises(ValueError, match="quantised"):
        subject.budget("L1/F0")


def test_a_multimodal_checkpoint_loads_as_text_and_installs_nothing(tmp_path, monkeypatch):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    config = hf.Gemma3Config(
        text_config=tiny.CONFIGS["gemma3"]().to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = hf.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("subprocess.check_call", lambda *args, **kwargs: pytest.fail("something was installed"))
    subject = tw.calibrate(tw.load(tmp_path, "cpu"), PROMPTS)
    ids = subject.tokens("Hi")
    torch.testing.assert_close(subject.model(ids), whole(ids).logits, atol=1e-4, rtol=1e-4)
    assert subject.route == "fast"
