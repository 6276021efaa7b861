"""Real SAELens objects and plain tensors as the candidates."""

import pytest
import sae_lens
import tiny
import torch
from sae_lens.saes.sae import SAEMetadata
from tiny import PROMPTS
from typer.testing import CliRunner

import tl_window as tw
from tl_window.cli import app

CONTRAST = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]))
KINDS = {
    "standard": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig, {}),
    "top_k": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig, {"k": 5}),
    "jump_relu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig, {}),
    "gated": (sae_lens.GatedSAE, sae_lens.GatedSAEConfig, {}),
    "transcoder": (sae_lens.Transcoder, sae_lens.TranscoderConfig, {"d_out": 32, "apply_b_dec_to_input": False}),
}


def random_sae(kind="standard", hook="blocks.2.hook_resid_pre", width=32, **about):
    torch.manual_seed(0)
    make, config, options = KINDS[kind]
    metadata = SAEMetadata(**{"hook_name": hook, "model_name": "tiny", **about})
    sae = make(config(d_in=width, d_sae=40, metadata=metadata, **options)).requires_grad_(False)
    for weight in sae.parameters():
        weight += 0.2 * torch.randn_like(weight)
    return sae


def planted_sae():
    """Feature 3 writes what the planted controller writes, and reads the `!` that turns it on."""
    metadata = SAEMetadata(hook_name="blocks.0.hook_resid_post")
    sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=64, d_sae=8, metadata=metadata)).requires_grad_(False)
    sae.W_dec[:] = torch.eye(64)[[33, 34, 35, 30, 36, 37, 38, 39]]
    sae.W_enc[:] = sae.W_dec.T
    return sae


@pytest.mark.parametrize(
    ("kind", "hook", "about", "layer"),
    [
        ("standard", "blocks.2.hook_resid_pre", {}, "L1/SAE"),
        ("top_k", "blocks.3.hook_resid_post", {}, "L3/SAE"),
        ("jump_relu", "blocks.0.hook_resid_pre", {}, "embed/SAE"),
        ("gated", "blocks.1.hook_mlp_out", {}, "L1/SAE"),
        ("transcoder", "blocks.2.ln2.hook_normalized", {"hook_name_out": "blocks.2.hook_mlp_out"}, "L2/TC"),
    ],
)
def test_delta_a_is_the_saes_own_encoding_of_its_own_hook_point(own, kind, hook, about, layer):
    sae = random_sae(kind, hook, model_name=own.model.cfg.model_name, **about)
    with torch.no_grad():
        last = torch.stack([own.model.run_with_cache(own.tokens(prompt))[1][hook][0, -1] for prompt in PROMPTS])
    expected = torch.tensor([0.5, 0.5, -0.5, -0.5]) @ sae.encode(last)
    features = tw.Features.from_sae(sae)
    scores = tw.screen(own, CONTRAST, "paper", among=features).to_frame().set_index("target").score
    assert list(scores[[f"{layer}{index}" for index in range(40)]]) == pytest.approx(expected.tolist(), abs=1e-4)
    torch.testing.assert_close(own.vector(features[f"{layer}7"]), sae.W_dec[7])
    assert len(tw.screen(own, CONTRAST, among=features)) == 40


def test_a_hook_point_that_is_off_by_default_is_read_once_it_is_on(own):
    sae = random_sae("transcoder", "blocks.1.hook_mlp_in", model_name=None, hook_name_out="blocks.1.hook_mlp_out")
    with pytest.raises(ValueError, match="set_use_hook_mlp_in"):
        tw.screen(own, CONTRAST, among=tw.Features.from_sae(sae))
    own.model.set_use_hook_mlp_in(True)
    found = tw.screen(own, CONTRAST, "paper", among=tw.Features.from_sae(sae)).to_frame()
    sae.cfg.metadata.hook_name = "blocks.1.hook_resid_mid"
    expected = tw.screen(own, CONTRAST, "paper", among=tw.Features.from_sae(sae)).to_frame()
    assert list(found.score) == pytest.approx(list(expected.score), abs=1e-5)


def test_plain_tensors_rank_as_the_sae_that_they_came_from(llama):
    for sae, options in ((random_sae(), {}), (random_sae("top_k"), {"top_k": 5})):
        bias = sae.b_enc - sae.b_dec @ sae.W_enc
        plain = tw.Features.from_tensors("blocks.2.hook_resid_pre", sae.W_enc, sae.W_dec.numpy(), bias, **options)
        ours, theirs = (
            tw.screen(llama.subject, CONTRAST, among=own).to_frame() for own in (plain, tw.Features.from_sae(sae))
        )
        assert list(ours.target) == list(theirs.target) and list(ours.score) == pytest.approx(
            list(theirs.score), abs=1e-4
        )


def test_a_ranking_gives_features_that_can_be_dosed_also_once_it_is_saved(llama, tmp_path):
    features = tw.Features.from_sae(random_sae())
    scores = tw.screen(llama.subject, CONTRAST, among=[features, tw.Features.from_sae(random_sae("gated"), "G")])
    scores.save(tmp_path / "scores.parquet")
    assert tw.read(tmp_path / "scores.parquet").top(80) == scores.top(80)
    assert scores.top(80)[scores.rank(features[5]) - 1] == features[5]
    assert scores.summary().startswith("80 features")


@pytest.mark.thorough
def test_discover_and_scan_find_a_planted_feature_with_the_planted_neurons_window(planted, tmp_path):
    features, behavior = tw.Features.from_sae(planted_sae()), tiny.shouting()
    of_neuron = tw.discover(planted, behavior, k=1, out=tmp_path).to_frame().iloc[0]
    for found in (
        tw.discover(planted, behavior, k=1, among=features, out=tmp_path),
        tw.scan(planted, behavior, among=features),
    ):
        best = found.to_frame().iloc[0]
        assert (
            found.controllers == ["L0/SAE3"] and found.funnel.get("features", found.funnel.get("features scanned")) == 8
        )
        assert (best.trigger, best.ceiling) == pytest.approx((of_neuron.trigger, of_neuron.ceiling))
    assert tw.read(tmp_path).doses[0].target == features[3]


@pytest.mark.thorough
def test_the_command_searches_a_saved_sae(planted_folder, tmp_path):
    sae = planted_sae()
    sae.cfg.metadata.model_name = "another"
    sae.save_model(tmp_path)
    arguments = [
        "discover",
        "--model",
        planted_folder,
        "--behavior",
        planted_folder / "shouting.toml",
        "--sae",
        tmp_path,
    ]
    assert "add --any-model" in CliRunner().invoke(app, list(map(str, arguments))).stderr
    assert "L0/SAE3   +v    open" in CliRunner().invoke(app, [*map(str, arguments), "--any-model"]).stdout
    (tmp_path / "sae_weights.safetensors").write_bytes(b"cut short")
    assert "SAELens cannot load" in CliRunner().invoke(app, list(map(str, arguments))).stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 16}, "width 16, and this model has d_model 32"),
        ({"model_name": "gpt2-small"}, "trained on gpt2-small, and this model is tiny"),
        ({"hook": "blocks.9.hook_resid_post"}, "layers 0-3"),
        ({"hook": "blocks.1.attn.hook_z"}, "between blocks"),
        ({"hook": None}, "does not say where it reads"),
        ({"kind": "transcoder"}, "does not say where it writes"),
        ({"kind": "transcoder", "hook": "blocks.1.nowhere", "hook_name_out": "blocks.1.hook_mlp_out"}, "no hook point"),
        ({"kind": "transcoder", "width": 16, "hook_name_out": "blocks.2.hook_mlp_out"}, "take 16 numbers"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(llama, changes, message):
    with pytest.raises(ValueError, match=message):
        tw.screen(llama.subject, CONTRAST, among=tw.Features.from_sae(random_sae(**changes)))


def test_a_models_alias_is_the_same_model(own):
    own.model.cfg.model_name = "openai-community/gpt2"
    assert len(tw.screen(own, CONTRAST, among=tw.Features.from_sae(random_sae(model_name="gpt2-small")))) == 40


def test_other_mistakes_name_their_remedy(llama):
    features = tw.Features.from_sae(random_sae())
    with pytest.raises(TypeError, match="from_sae"):
        tw.screen(llama.subject, CONTRAST, among=random_sae())
    with pytest.raises(TypeError, match="from_tensors"):
        tw.Features.from_sae(torch.eye(32))
    in_training = sae_lens.BatchTopKTrainingSAEConfig(d_in=32, d_sae=40, k=4, metadata=random_sae().cfg.metadata)
    with pytest.raises(ValueError, match="save_inference_model"):
        tw.Features.from_sae(sae_lens.BatchTopKTrainingSAE(in_training))
    with pytest.raises(ValueError, match="its own name"):
        tw.screen(llama.subject, CONTRAST, among=[features, features])
    with pytest.raises(ValueError, match=r"needs \.T"):
        tw.Features.from_tensors("hook_embed", torch.ones(40, 32), torch.ones(40, 32))
    with pytest.raises(ValueError, match="no feature 40"):
        features[40]
