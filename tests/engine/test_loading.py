"""Models that load, and models that are refused."""

import peft
import pytest
import tiny
import torch
import transformers as hf
from tiny import PROMPTS
from torch.nn.utils import prune

import tl_window as tw


def test_a_plain_transformers_model_is_told_how_to_wrap_itself():
    with pytest.raises(TypeError, match="boot_transformers"):
        tw.calibrate(tiny.plain("llama"))


def test_a_mixture_whose_experts_are_quantised_has_no_neurons_but_takes_directions():
    model = tiny.bridge(tiny.plain("mixtral"))
    for block in model.blocks:
        del block.mlp.original_component.experts.is_transposed  # as in the classes that the quantisers swap in
    model.original_model.set_experts_implementation("eager")
    subject = tw.calibrate(model, tiny.PROMPTS, fast=False)
    with pytest.raises(ValueError, match="mixture of experts whose weights cannot be read"):
        subject.budget("L1/E0/F0")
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


class Quantised(torch.nn.Module):
    """A linear layer as the quantising libraries keep it: narrow numbers under some name, and a scale."""

    def __init__(self, linear, name, dtype):
        super().__init__()
        self.name, self.bias = name, None
        self.register_parameter(name, torch.nn.Parameter((linear.weight * 100).to(dtype), requires_grad=False))
        self.register_buffer("scale", torch.tensor(0.01))

    def forward(self, x):
        return x @ (getattr(self, self.name).float() * self.scale).T


def quantised(name, dtype):
    plain = tiny.plain("llama")
    plain.config.quantization_config = {"quant_method": "gptq"}  # so that TransformerLens casts nothing
    for path, module in list(plain.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            plain.model.set_submodule(path, Quantised(module, name, dtype))
    return plain


def test_a_model_in_8_bit_floats_is_refused():
    with pytest.raises(ValueError, match="quantised"):
        tw.calibrate(tiny.bridge(quantised("weight", torch.float8_e4m3fn)), PROMPTS)


@pytest.mark.parametrize(
    ("name", "dtype"), [("weight", torch.int8), ("qweight", torch.int32)], ids=["bitsandbytes", "gptq"]
)
def test_a_quantised_model_has_no_neurons_but_takes_directions(name, dtype):
    plain = quantised(name, dtype)
    subject, dose = tw.calibrate(tiny.bridge(plain), PROMPTS), [tw.Dose(tw.Direction(1, torch.arange(32.0)), 0.8)]
    with pytest.raises(ValueError, match="quantised"):
        subject.budget("L1/F0")
    assert tw.generate(subject, "Hi", dose, 4) == [tiny.reference_reply(plain, subject, "Hi", dose, 4)]


def with_lora(family, layer_name):
    config = peft.LoraConfig(r=4, target_modules=[layer_name], init_lora_weights=False)
    return peft.get_peft_model(tiny.plain(family), config)


@pytest.mark.parametrize(
    ("family", "layer_name"), [("llama", "down_proj"), ("phi3", "qkv_proj"), ("phi3", "gate_up_proj")]
)
def test_an_adapter_that_would_be_left_out_is_refused_until_it_is_merged(family, layer_name):
    tuned = with_lora(family, layer_name)
    with pytest.raises(ValueError, match=r"merge_and_unload\(\)"):
        tw.calibrate(tiny.bridge(tuned.get_base_model()), PROMPTS).vector("L1/F7")
    merged = tuned.merge_and_unload()
    subject = tw.calibrate(tiny.bridge(merged), PROMPTS)
    assert not subject.post_norm and torch.equal(subject.vector("L1/F7"), tiny.write_of(merged, tw.Neuron(1, 7)))


def merged_in_place():
    tuned = with_lora("llama", "down_proj")
    tuned.merge_adapter()
    return tuned.get_base_model()


def saved_whole():
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"])
    tuned = peft.get_peft_model(tiny.plain("llama"), config).get_base_model()
    tiny.down_projection(tuned, 1).weight.data.mul_(-2)
    return tuned


def pruned():
    model = tiny.plain("llama").requires_grad_(False)
    prune.l1_unstructured(tiny.down_projection(model, 1), "weight", 0.5)
    return model


@pytest.mark.parametrize("make", [merged_in_place, saved_whole, pruned])
def test_a_down_projection_that_is_still_one_matrix_gives_its_true_writes(make):
    model = make()
    written = tiny.down_projection(model, 1)(torch.eye(48)[7])
    torch.testing.assert_close(tw.calibrate(tiny.bridge(model), PROMPTS).vector("L1/F7"), written)


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_virtual_tokens_are_refused(config):
    tuned = peft.get_peft_model(tiny.plain("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=4))
    with pytest.raises(ValueError, match="prompt or prefix tuning"):
        tw.calibrate(tiny.bridge(tuned), PROMPTS)


def test_a_model_whose_mlp_takes_a_flat_list_of_tokens_is_dosed_in_the_right_places():
    plain = tiny.plain("opt")
    subject = tw.calibrate(tiny.bridge(plain), PROMPTS, fast=False)
    push = 2 * subject.budget("L1/F7") * torch.eye(48)[7]
    with plain.model.decoder.layers[1].fc2.register_forward_pre_hook(lambda _, neurons: neurons[0] + push):
        expected = [tiny.reference_reply(plain, subject, prompt, [], 5) for prompt in PROMPTS]
    assert tw.generate(subject, PROMPTS, tw.Dose("L1/F7", 2, "neuron"), 5) == expected


def test_a_model_with_attention_of_its_own_says_why_it_is_slow():
    assert "attention interface" in tw.calibrate(tiny.bridge(tiny.plain("gptj")), PROMPTS).route


def test_an_adapter_elsewhere_acts_even_if_it_was_zero_at_calibration():
    tuned = with_lora("llama", "q_proj").get_base_model()
    model = tiny.bridge(tuned)
    trained = {weight: weight.clone() for name, weight in model.named_parameters() if "lora_B" in name}
    for weight in trained:
        weight.data.zero_()
    subject = tw.calibrate(model, PROMPTS)
    for weight, values in trained.items():
        weight.data.copy_(values)
    dose = [tw.Dose("L1/F7", 0.5)]
    assert tw.generate(subject, "Hi", dose, 6) == [tiny.reference_reply(tuned, subject, "Hi", dose, 6)]


def test_an_adapters_folder_is_told_how_to_merge_it(tmp_path):
    with_lora("llama", "q_proj").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="merge_and_unload"):
        tw.load(tmp_path)


@pytest.mark.parametrize("config", [hf.Qwen2_5_VLConfig, hf.Qwen3VLConfig])
def test_a_vision_model_with_no_text_half_of_its_own_gets_the_true_reason(tmp_path, config):
    config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a vision-language model"):
        tw.load(tmp_path)


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
def test_a_multimodal_checkpoint_loads_as_text_and_installs_nothing(tmp_path, monkeypatch, family):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    halves = {"text_config": tiny.CONFIGS[family]().to_dict(), "vision_config": vision}
    config = hf.Gemma3Config(**halves, mm_tokens_per_image=4) if family == "gemma3" else hf.Mistral3Config(**halves)
    whole = hf.AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("subprocess.check_call", lambda *args, **kwargs: pytest.fail("something was installed"))
    subject = tw.calibrate(tw.load(tmp_path, "cpu"), PROMPTS)
    ids = subject.tokens("Hi")
    torch.testing.assert_close(subject.model(ids), whole(ids).logits, atol=1e-4, rtol=1e-4)
    assert subject.route == "fast"
