"""Directions by hook name and over several layers, and doses at prompt positions, against plain transformers."""

import pickle
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from tiny import PROMPTS

import tl_window as tw
from tl_window.core.doses import steps_of

V, W, X = torch.randn(3, 32, generator=torch.Generator().manual_seed(1))
BAND = tw.Direction({"hook_embed": 0.1 * X, 1: V, "blocks.3.hook_resid_pre": 2 * W}, name="band")
MARGIN = tw.Behavior(PROMPTS[:2], lambda prompt, reply: False, (PROMPTS[:2], PROMPTS[2:]), tw.Margin("y", "n"), 4)


def entering(plain, pushes):
    """Hooks that add each push to the residual that enters its block."""
    stack = ExitStack()
    for block, push in pushes.items():
        stack.enter_context(
            tiny.blocks(plain)[block].register_forward_pre_hook(lambda _, x, p=push: (x[0] + p, *x[1:]))
        )
    return stack


def norms_entering(case):
    with torch.no_grad():
        states = [
            torch.stack(case.plain(torch.tensor([row.prompt + row.opening]), output_hidden_states=True).hidden_states)[
                :, 0, len(row.prompt) :
            ]
            for row in case.subject.generic
        ]
    return case.subject.visible(torch.cat(states, 1)).norm(dim=-1).quantile(0.5, 1)


def test_a_direction_over_several_layers_climbs_one_ladder_on_every_family(case):
    norms, vectors = norms_entering(case), {0: 0.1 * X, 2: V, 3: 2 * W}
    turn = case.subject.visible(sum(vector / norms[block] for block, vector in vectors.items())).norm()
    assert case.subject.budget(BAND) == pytest.approx(float(1 / turn), rel=1e-4)
    with entering(case.plain, {block: 0.8 / turn * vector for block, vector in vectors.items()}):
        expected = [tiny.reference_reply(case.plain, case.subject, prompt, [], 5) for prompt in PROMPTS[:2]]
    assert tw.generate(case.subject, PROMPTS[:2], tw.Dose(BAND, 0.8), 5) == expected
    with case.subject.model.hooks(fwd_hooks=tw.inject(case.subject, BAND, 0.8)):
        assert tw.generate(case.subject, PROMPTS[:2], horizon=5) == expected


@pytest.mark.parametrize(
    "hook",
    [
        "hook_embed",
        "blocks.0.hook_resid_pre",
        "blocks.2.hook_resid_pre",
        "blocks.2.hook_resid_post",
        "blocks.1.hook_mlp_out",
        "blocks.3.hook_resid_post",
    ],
)
def test_a_direction_acts_as_a_hook_of_that_name_does(own, hook):
    direction = tw.Direction(hook, V)
    push = 0.9 * own.budget(direction) * V.to(tiny.DEVICE)
    dosed = tw.generate(own, PROMPTS, tw.Dose(direction, 0.9), 5)
    with own.model.hooks(fwd_hooks=[(hook, lambda x, hook: x + push)]):
        assert tw.generate(own, PROMPTS, horizon=5) == dosed
    assert dosed != tw.generate(own, PROMPTS, horizon=5)


def test_alpha_and_beta_over_several_layers_count_the_terms_between_layers(llama):
    t = torch.zeros((), requires_grad=True)
    (yes,), (no,) = map(llama.subject.engine.tokenizer.encode, "yn")
    with entering(llama.plain, {layer + 1: t * vector for layer, vector in BAND.vectors.items()}):
        logits = torch.cat([llama.plain(llama.subject.tokens(prompt).cpu()).logits[:, -1] for prompt in MARGIN.prompts])
    (alpha,) = torch.autograd.grad((logits[:, yes] - logits[:, no]).mean(), t, create_graph=True)
    (row,) = tw.attribute(llama.subject, MARGIN, BAND).to_frame().itertuples()
    assert [row.alpha, row.beta] == pytest.approx([alpha.item(), torch.autograd.grad(alpha, t)[0].item()], rel=1e-3)


def test_the_ways_to_give_several_vectors_agree(llama):
    expected = tw.Direction({1: V, 2: W})
    assert tw.Direction([1, 2], torch.stack([V, W])) == tw.Direction(np.array([2, 1]), [W, V]) == expected
    assert tw.Direction({0: 0 * V, "blocks.2.hook_resid_pre": V.numpy(), 2: W.tolist()}) == expected
    assert tw.Direction(range(1, 3), V) == tw.Direction({1: V, 2: V}) != tw.Direction({0: V, 2: V})
    assert (str(BAND), str(tw.Direction("hook_embed", V, "v"))) == ("embed-2/band", "embed/v")
    several = tw.mean_difference(llama.subject, MARGIN, [1, 3])
    torch.testing.assert_close(several.vectors[3], tw.mean_difference(llama.subject, MARGIN, 3).vector)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("blocks.2.hook_resid_mid", V), "between blocks"),
        (("blocks.2.mlp.hook_post", V), "between blocks"),
        ((-1, V), "at least 0"),
        (([1, 2, 3], torch.stack([V, W])), "3 layers and 2 vectors"),
        (({1: V, "blocks.2.hook_resid_pre": W},), "same place"),
        (({1: V, 2: W[:5]},), "widths"),
        (({1: V, 2: W / 0},), "not finite"),
        (({},), "zero"),
        ((1,), "layer, vector"),
    ],
)
def test_a_direction_that_cannot_be_placed_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.Direction(*arguments)


def test_saved_results_hold_their_directions(llama, tmp_path):
    subject, targets = llama.subject, [BAND, tw.Direction("hook_embed", V), tw.Direction(2, W, "F7"), tw.Neuron(1, 1)]
    results = [
        tw.sweep(subject, targets, MARGIN, [0.5], gate="paper"),
        tw.attribute(subject, MARGIN, targets),
        tw.drive_curve(subject, targets, [0.5]),
        tw.write_geometry(subject, MARGIN.but(detect=None), targets),
        tw.stack(subject, [tw.Dose(target, 0.1) for target in targets], MARGIN),
    ]
    for result in results:
        result.save(tmp_path / "result.parquet")
        assert [tw.read(tmp_path / "result.parquet").target(str(target)) for target in targets] == targets
    with pytest.raises(ValueError, match="does not hold the vector"):
        results[0].target("L1/other")


def test_a_controllers_name_serves_as_a_target_and_its_controls_span_its_layers(planted, tmp_path):
    write = planted.vector(tiny.CONTROLLER)
    both = tw.Direction({"hook_embed": write, 0: write}, name="both")
    tw.find_windows(planted, both, tiny.shouting(), out=tmp_path)
    found = tw.read(tmp_path)
    assert found.controllers == ["embed-0/both"] and found.doses[0].target == both
    assert set(found.tables["control_replies"].control) == {f"embed-0/random {n}" for n in (1, 2, 3)}
    name = pickle.loads(pickle.dumps(found.controllers[0]))
    assert tw.generate(planted, "say a", tw.Dose(name, found.doses[0].g), 4) == ["BCDE"]


@pytest.mark.parametrize("positions", [[0], [2, 3, -2], range(-3, 0), [1, 1, -8]], ids=str)
def test_a_dose_at_prompt_positions_acts_there_alone(llama, positions):
    subject, prompts, expected = llama.subject, [PROMPTS[2], PROMPTS[1]], []
    push = 1.5 * subject.budget(tw.Direction(0, V)) * V
    for prompt in prompts:
        places = sorted({position % subject.tokens(prompt).shape[1] for position in positions})

        def add(_, __, x, places=places):
            return x.index_add(1, torch.tensor(places), push.expand(1, len(places), -1))

        with tiny.blocks(llama.plain)[0].register_forward_hook(add):
            expected.append(tiny.reference_reply(llama.plain, subject, prompt, [], 6))
    dose = tw.Dose(tw.Direction(0, V), 1.5, positions=positions)
    assert expected != tw.generate(subject, prompts, horizon=6)
    for own in (subject, tw.calibrate(subject.model, PROMPTS, fast=False)):
        assert tw.generate(own, prompts, dose, 6) == expected


def test_a_sweep_at_positions_keeps_them_apart_in_its_folder_and_in_its_doses(llama, tmp_path):
    behavior = tw.Behavior(PROMPTS, horizon=6)
    for positions in (None, [1, 2], [-1]):
        tw.sweep(llama.subject, "L0/F3", behavior, [2], gate="paper", positions=positions, out=tmp_path)
        swept, dose = tw.read(tmp_path), tw.Dose("L0/F3", 2, positions=positions)
        assert swept.dose("L0/F3", 2) == dose
        assert list(swept.to_frame().reply) == tw.generate(llama.subject, PROMPTS, dose, 6)


@given(st.lists(st.integers(-12, 11), min_size=1))
def test_a_doses_stretches_cover_each_of_its_positions_once(positions):
    stretches = steps_of(tw.Dose("L0/F0", 1, positions=positions), 12)
    covered = [step + 11 for start, stop in stretches for step in range(start, stop)]
    assert covered == sorted({position % 12 for position in positions})


def test_positions_that_cannot_be_dosed_are_refused(llama):
    with pytest.raises(ValueError, match="position 40, and a prompt has only"):
        tw.generate(llama.subject, "Hi", tw.Dose("L0/F0", 1, positions=40))
    with pytest.raises(ValueError, match="give two doses"):
        tw.Pin("L0/F0", 1, start=0, positions=1)
    with pytest.raises(ValueError, match="not a mask"):
        tw.Dose("L0/F0", 1, positions=torch.arange(6) > 3)
    with pytest.raises(ValueError, match="empty"):
        tw.Dose("L0/F0", 1, positions=[])
