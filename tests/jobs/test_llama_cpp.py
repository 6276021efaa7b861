"""Control vectors in the real llama.cpp. Its programs must be on PATH; conda-forge has them."""

import json
import shutil
import subprocess

import gguf
import pytest
import torch
import transformers as hf
from einops import rearrange

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")]
NAME, HORIZON = "HuggingFaceTB/SmolLM2-135M-Instruct", 24


def write_vocabulary(writer, words):
    tokens = words.convert_ids_to_tokens(range(len(words)))
    kinds = [
        gguf.TokenType.CONTROL if i in words.added_tokens_decoder else gguf.TokenType.NORMAL for i in range(len(words))
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(words.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(words.bos_token_id)
    writer.add_eos_token_id(words.eos_token_id)
    writer.add_add_bos_token(False)


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """The model as an fp32 GGUF file."""
    path = tmp_path_factory.mktemp("llama_cpp") / "model.gguf"
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    write_vocabulary(writer, hf.AutoTokenizer.from_pretrained(NAME))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, and transformers halves
            weight = rearrange(weight, "(head two half) d -> (head half two) d", two=2, half=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def reply_of(model_file, subject, prompt, *options):
    text = subject.engine.tokenizer.decode(subject.encode([prompt])[0])
    command = [
        "llama-completion",
        "-m",
        model_file,
        "-p",
        text,
        "-n",
        HORIZON,
        "--temp",
        0,
        "-no-cnv",
        "--no-display-prompt",
    ]
    said = subprocess.run(
        list(map(str, [*command, *options])), capture_output=True, check=True, stdin=subprocess.DEVNULL
    )
    return said.stdout.decode(errors="replace").replace("[end of text]", "").strip()


def count_same(model_file, subject, dose, *options):
    expected = tw.generate(subject, QUESTIONS, dose, HORIZON)
    assert not set(expected) & set(tw.generate(subject, QUESTIONS, horizon=HORIZON))
    found = [reply_of(model_file, subject, prompt, *options) for prompt in QUESTIONS]
    same = sum(ours.strip() == theirs for ours, theirs in zip(expected, found, strict=True))
    print(f"{dose.target}: {same} of {len(found)} replies are the same")
    return same


@pytest.mark.parametrize("dose", [tw.Dose("L12/F363", -0.5), tw.Dose("L29/F100", 0.9)], ids=["middle", "last"])
def test_an_exported_control_vector_gives_the_dosed_replies(smol, model_file, dose, tmp_path):
    path = tw.export(smol, dose, tmp_path / "dose.gguf")
    assert count_same(model_file, smol, dose, "--control-vector", path) >= 10


def test_a_control_vector_that_llama_cpp_made_acts_here_as_it_does_there(smol, model_file, tmp_path):
    for name, mood in (("positive", "happy"), ("negative", "sad")):
        (tmp_path / f"{name}.txt").write_text(f"I am very {mood} today\nWhat a {mood} story it is\n")
    files = ["--positive-file", "positive.txt", "--negative-file", "negative.txt", "-o", "happy.gguf"]
    subprocess.run(
        ["llama-cvector-generator", "-m", model_file, "--method", "mean", *files],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    direction = tw.read_direction(tmp_path / "happy.gguf", layers=range(10, 21))
    options = ["--control-vector-scaled", f"{tmp_path / 'happy.gguf'}:4", "--control-vector-layer-range", 10, 20]
    assert count_same(model_file, smol, tw.Dose(direction, 4 / smol.budget(direction)), *options) >= 10
