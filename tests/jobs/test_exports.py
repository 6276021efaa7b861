"""A dose outside the library: in plain transformers, and in files."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers as hf
from hypothesis import given, strategies as st
from tiny import PROMPTS
from typer.testing import CliRunner

import tl_window as tw
from tl_window.cli import app

V, W = torch.randn(2, 32, generator=torch.Generator().manual_seed(2))
HAS_BIAS = {"gpt2", "neox", "llama", "smollm3", "granite", "sentencepiece"}


def replies_of(folder, prompts, horizon=8):
    """What someone who has only transformers would get."""
    model, words = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    replies = []
    for prompt in prompts:
        asked = words.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**asked, max_new_tokens=horizon, do_sample=False)[0, asked.input_ids.shape[1] :].tolist()
        replies.append(words.decode([token for token in reply if token not in (1, 3)]))
    return replies


def weights_of(subject):
    return [weight.clone() for weight in subject.model.parameters()]


def assert_reproduced(subject, doses, folder):
    before = weights_of(subject)
    tw.export(subject, doses, folder)
    expected = tw.generate(subject, PROMPTS, doses, 8)
    assert replies_of(folder, PROMPTS) == expected != tw.generate(subject, PROMPTS, horizon=8)
    assert all(map(torch.equal, before, weights_of(subject)))


def test_a_folder_gives_the_dosed_replies_in_plain_transformers_or_its_family_is_refused(case, tmp_path):
    doses = [tw.Dose("L1/F7", 0.6), tw.Dose("L0/F2", -0.4, "neuron"), tw.Dose(tw.Direction({1: V, 3: W}), 0.4)]
    if case.family in HAS_BIAS:
        assert_reproduced(case.subject, doses, tmp_path / "steered")
        return
    with pytest.raises(ValueError, match="no place for this dose"):
        tw.export(case.subject, doses, tmp_path / "steered")
    assert not list(tmp_path.iterdir())


def test_every_family_takes_a_dose_of_the_embedding(case, tmp_path):
    assert_reproduced(case.subject, tw.Dose(tw.Direction("hook_embed", V), 0.7), tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["opt", "gptj", *tiny.MIXTURES])
def test_other_families_and_mixtures(family, tmp_path):
    subject = tw.calibrate(tiny.bridge(tiny.plain(family)), PROMPTS)
    doses = (
        [tw.Dose("L1/E2/F3", 0.5), tw.Dose("L2/E1/F0", 3, "neuron")]
        if family in tiny.MIXTURES
        else tw.Dose("L1/F3", 0.8)
    )
    if family in ("opt", "gptj", "gpt_oss"):
        assert_reproduced(subject, doses, tmp_path)
    else:
        with pytest.raises(ValueError, match="no place for this dose"):
            tw.export(subject, doses, tmp_path)


def test_a_half_precision_model_is_exported_in_its_own_dtype(tmp_path):
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama").bfloat16()), PROMPTS)
    tw.export(subject, tw.Dose("L1/F7", 0.6), tmp_path)
    bias = safetensors.torch.load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.down_proj.bias"]
    assert torch.equal(bias, (0.6 * subject.budget("L1/F7") * subject.vector("L1/F7")).bfloat16())


def test_the_files_hold_t_v_where_it_is_added_and_read_back_as_the_same_dose(llama, tmp_path):
    subject, doses = llama.subject, [tw.Dose("L2/F7", -0.6, "neuron"), tw.Dose(tw.Direction({1: V, 2: W}), 0.3)]
    first, second = (dose.g * subject.budget(dose.target) for dose in doses)
    expected = {1: second * V, 2: first * tiny.write_of(llama.plain, doses[0].target) + second * W}

    reader = gguf.GGUFReader(tw.export(subject, doses, tmp_path / "dose.gguf"))
    assert reader.get_field("general.architecture").contents() == "controlvector"
    assert reader.get_field("controlvector.model_hint").contents() == "llama"
    found = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    torch.testing.assert_close(found, {f"direction.{layer}": push for layer, push in expected.items()})

    with safetensors.safe_open(tw.export(subject, doses, tmp_path / "dose.safetensors"), "pt") as file:
        torch.testing.assert_close(file.get_tensor("blocks.2.hook_resid_post"), expected[2])
        assert json.loads(file.metadata()["tl_window"])["doses"][0]["g"] == -0.6

    for path in tmp_path.iterdir():
        direction = tw.read_direction(path)
        at_strength_one = tw.Dose(direction, 1 / subject.budget(direction))
        assert tw.generate(subject, PROMPTS, at_strength_one, 8) == tw.generate(subject, PROMPTS, doses, 8)


@pytest.mark.parametrize(
    ("dose", "name", "message"),
    [
        (tw.Pin("L1/F0", 2), "a.gguf", "A pin"),
        (tw.Dose("L1/F0", 2, "pin"), "a", "A pin"),
        (tw.Dose("L1/F0", 1, stop=3), "a.safetensors", "schedule"),
        (tw.Dose("L1/F0", 1, start=0), "a", "schedule"),
        (tw.Dose("L1/F0", 1, positions=[2]), "a.gguf", "schedule"),
        (tw.Dose("L0/F0", 1), "a.gguf", "after layer 0"),
        (tw.Dose(tw.Direction("hook_embed", V), 1), "a.GGUF", "to the embedding"),
        (tw.Dose("L1/F0", 0), "a.gguf", "nothing to export"),
        (tw.Dose("L1/F0", 1), "a.pt", "not exported as .pt"),
        (tw.Dose("L9/F0", 1), "a", "outside this model"),
    ],
)
def test_what_a_format_cannot_express_is_refused_and_nothing_is_written(llama, tmp_path, dose, name, message):
    with pytest.raises(ValueError, match=message):
        tw.export(llama.subject, dose, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "neuron", "message"), [("olmo2", "L1/F0", "a norm follows"), ("mixtral", "L1/E0/F0", "routed")]
)
def test_an_activations_dose_that_is_no_fixed_vector_has_no_file(family, neuron, message, tmp_path):
    subject = tw.calibrate(tiny.bridge(tiny.plain(family)), PROMPTS)
    with pytest.raises(ValueError, match=message):
        tw.export(subject, tw.Dose(neuron, 1, "neuron"), tmp_path / "a.gguf")


def test_a_checkpoint_cannot_hold_hooks(own, tmp_path_factory):
    with own.model.hooks(fwd_hooks=tw.inject(own, "L0/F0", 1)), pytest.raises(ValueError, match="hooks attached"):
        tw.export(own, tw.Dose("L1/F0", 1), tmp_path_factory.mktemp("steered"))


def test_nothing_is_written_over_but_an_earlier_vector(planted_folder, tmp_path):
    subject, dose = tw.calibrate(tw.load(planted_folder, "cpu")), tw.Dose("L1/F1", 0.5)
    (tmp_path / "link").symlink_to(planted_folder)
    (tmp_path / "model.safetensors").write_bytes((planted_folder / "model.safetensors").read_bytes())
    before = {path: path.read_bytes() for path in [*planted_folder.iterdir(), tmp_path / "model.safetensors"]}
    for path in (planted_folder, planted_folder / "model.safetensors", tmp_path / "link" / "new"):
        with pytest.raises(ValueError, match="loaded from"):
            tw.export(subject, dose, path)
    with pytest.raises(ValueError, match="is no steering vector"):
        tw.export(subject, dose, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not an empty folder"):
        tw.export(subject, dose, tmp_path)
    assert before == {path: path.read_bytes() for path in before}
    first, second = (tw.read_direction(tw.export(subject, tw.Dose("L1/F1", g), tmp_path / "a.gguf")) for g in (1, 2))
    torch.testing.assert_close(2 * first.vector, second.vector)


def test_an_export_that_fails_halfway_leaves_nothing(llama, tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hf.PreTrainedTokenizerBase, "save_pretrained", full_disk)
    with pytest.raises(OSError, match="No space left"):
        tw.export(llama.subject, tw.Dose("L1/F0", 1), tmp_path / "steered")
    assert not list(tmp_path.iterdir())


def control_vector(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for name, values in tensors.items():
        writer.add_tensor(name, np.asarray(values))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def test_a_control_vector_is_read_in_any_order_and_float_type(tmp_path):
    path = control_vector(tmp_path / "calm.gguf", {"direction.3": V.double(), "direction.1": W, "direction.2": 0 * W})
    assert tw.read_direction(path) == tw.Direction({1: W, 3: V}, name="calm")
    assert tw.read_direction(str(path), layers=3, name="c") == tw.Direction(3, V, "c")
    with pytest.raises(ValueError, match="Choose from L1, L3"):
        tw.read_direction(path, layers=range(9))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [({"token_embd.weight": V}, "no control vector"), ({"direction.1": V / 0}, "not finite"), ({}, "no usable")],
)
def test_a_file_with_no_usable_vector_is_named(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=rf"bad\.gguf.*{message}"):
        tw.read_direction(control_vector(tmp_path / "bad.gguf", tensors))


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
@given(data=st.data())
def test_a_file_that_is_cut_short_is_named(llama, tmp_path_factory, suffix, data):
    path = tw.export(llama.subject, tw.Dose("L1/F0", 1), tmp_path_factory.mktemp("cut") / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size - 1))])
    with pytest.raises(ValueError, match="cut short"):
        tw.read_direction(path)


def test_no_flipped_bit_in_a_header_gives_anything_but_a_vector_or_a_plain_error(tmp_path):
    whole = control_vector(tmp_path / "a.gguf", {"direction.1": V}).read_bytes()
    refused = 0
    for place in range(len(whole) - V.nbytes):
        (tmp_path / "a.gguf").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            tw.read_direction(tmp_path / "a.gguf")
        except ValueError as error:
            refused += "a.gguf" in str(error) or pytest.fail(str(error))
    assert refused > 50


@pytest.mark.thorough
def test_the_command_exports_a_runs_best_dose_and_sweeps_a_vectors_file(planted_folder, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])

    about = ["--model", planted_folder, "--behavior", planted_folder / "shouting.toml"]
    run("discover", *about, "-k", 1, "--out", tmp_path / "run")
    assert "L0/F5 at g = " in run("export", "--run", tmp_path / "run", "--out", tmp_path / "steered").stdout
    assert tw.generate(tw.calibrate(tw.load(tmp_path / "steered", "cpu")), "say a", horizon=4) == ["BCDE"]

    run("export", "L0/F5", "-g", 0.5, "--model", planted_folder, "--out", tmp_path / "loud.safetensors")
    assert "L0/loud   +v    open" in run("sweep", tmp_path / "loud.safetensors", *about, "-g", 0.5).stdout
    assert "Say what to export" in run("export", "L0/F5", "--out", tmp_path / "a.gguf").stderr
    assert (
        "no open window of L1/F1" in run("export", "L1/F1", "--run", tmp_path / "run", "--out", tmp_path / "b").stderr
    )
