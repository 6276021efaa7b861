"""The paper's claims, measured on any model. Usage: python benchmarks/replicate.py MODEL [--dtype bfloat16]

For the paper's own models it doses the published controllers. For any other it discovers controllers first, unless
`--gate BEHAVIOR=NEURON` names them.
"""

import argparse

import pandas as pd
from common import machine

import tl_window as tw
from tl_window.core.targets import both_signs
from tl_window.model.activations import drive_limits

PARTS = ["drive", "ceiling", "gates"]
HELD_OUT_SEED = 1  # fixed before any forecast was scored
# Behaviour, neuron, trigger and ceiling, from the paper's Tables 7 and 15 and Fig. 15.
PUBLISHED = {
    "Qwen3-4B": [("language:zh", "L25/F347", 0.32, 0.84)],
    "Qwen3.5-2B": [
        ("operator", "L16/F2493", 0.31, 0.84),
        *(("framing", neuron, 0.6, None) for neuron in ("L8/F3742", "L8/F645", "L10/F4780")),
    ],
    "Llama-3.1-8B": [("operator", "L19/F13312", 0.35, 0.84), ("framing", "L16/F3146", None, None)],
}


def claim(name, paper, measured):
    print(f"{name:<34} paper: {paper:<36} here: {measured}", flush=True)


def drive_claims(subject):
    neurons = subject.random_neurons(8, subject.criteria.seed)
    writes = [tw.Direction(neuron.layer, subject.vector(neuron)) for neuron in neurons]  # which are only injected
    injected = tw.drive_curve(subject, writes, g=[-2, -0.5, 0.5, 2]).to_frame().groupby("g")
    gap = (injected.measured.mean() - injected.nominal.mean()).abs().max()
    claim("drive curve, mean of 8 neurons", "within 0.02 of g/√(1+g²)", f"within {gap:.3f}")

    limits = pd.Series(drive_limits(subject, both_signs(neurons)))
    reached = f"{limits.median():.2f} ({limits.min():.2f} to {limits.max():.2f})"
    claim("highest cosine by the activation", "1, unless a norm follows the MLP", reached)


def ceiling_claims(subject, fitted, held_out):
    try:
        forecast = tw.fit_ceiling(subject, fitted)
    except ValueError as error:
        claim("m* and forecast", "1.4 to 1.8; MAE 0.14", f"not measured. {error}")
        return
    text = "{m_star:.2f}, spread {spread:.2f}, R² {r2:.2f}, slope {depth_slope:.2f}, PR {participation_ratio:.1f}"
    claim("m*", "1.4 to 1.8; Gemma 0.31", text.format(**forecast.statistics))
    by_neuron = forecast.to_frame().groupby("target").m.mean()
    unreached = forecast.to_frame().m.isna().sum()
    claim("  its standard error", "", f"{by_neuron.sem():.2f}; {unreached} of {len(forecast)} branches never collapse")
    text = "{mae_by_disruption:.3f}; depth {mae_by_depth:.3f}; constant {mae_by_constant:.3f}"
    claim("ceiling MAE, leaving one out", "0.14 (0.09 to 0.23)", text.format(**forecast.statistics))
    if not held_out:
        return

    others = subject.random_neurons(held_out, HELD_OUT_SEED, avoid=subject.targets(forecast.to_frame().target))
    scored = forecast.commit(others).score(tw.find_ceilings(subject, others))
    paper = (scored.to_frame().ceiling - tw.drive(1.5)).abs().mean()
    text = "{mae:.3f} ({mae_low:.3f} to {mae_high:.3f}); depth {mae_by_depth:.3f}; "
    text += "constant {mae_by_constant:.3f}; coverage {coverage:.2f}"
    claim(
        f"ceiling MAE, {held_out} other neurons",
        "0.14 (0.09 to 0.23)",
        f"{text.format(**scored.errors)}; m* = 1.5: {paper:.3f}",
    )


def controller_claims(subject, behavior, found, controls):
    best = found.best()
    controller, row = best.index[0], best.iloc[0]
    if row.verdict != "open":
        claim(f"{behavior.name} controller", "exists", f"none open; the best is {controller}, {row.verdict}")
        return
    claim(
        f"{behavior.name} controller",
        "trigger 0.3, ceiling 0.84",
        f"{controller}: trigger {row.trigger:.2f}, ceiling {row.ceiling:.2f}, peak {row.peak:.2f}",
    )
    onset = tw.surface(tw.sweep(subject, controller, behavior, [row.g], None)).onsets.iloc[-1]
    claim(
        "  onset at the peak dose",
        "operator 8, language 1",
        f"{onset.onset:.0f} ({onset.onset_low:.0f} to {onset.onset_high:.0f})",
    )
    claim(
        "  matched random neurons",
        "0 of 10 open",
        tw.random_controls(subject, controller, behavior, controls).summary(),
    )
    after = max(1, min(int(onset.onset) // 2 if behavior.name == "operator" else 8, behavior.horizon - 1))
    rates = tw.release(subject, controller, behavior, row.g, after).to_frame().set_index("condition").rate_after
    claim(
        f"  release after {after} tokens",
        "operator reverts, language persists",
        ", ".join(f"{k} {v:.2f}" for k, v in rates.items()),
    )
    doses = [tw.Dose(t, r.sign * abs(row.g), subject.mode_for(subject.target(t))) for t, r in best.head(3).iterrows()]
    stacked = tw.stack(subject, doses, behavior).to_frame()[1:]
    claim(
        "  equal-dose stacking",
        "K = 1 is best",
        ", ".join(f"K = {r.k} ({r.added}) {r.rate:.2f}" for r in stacked.itertuples()),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype")
    parser.add_argument("--fitted", type=int, default=24, help="neurons to fit the forecast on")
    parser.add_argument("--held-out", type=int, default=30, help="neurons to score it on; may be 0")
    parser.add_argument("--controls", type=int, default=10)
    parser.add_argument("--gate", dest="controllers", action="append", default=[], metavar="BEHAVIOR=NEURON,...")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args(arguments)
    subject = tw.calibrate(tw.load(options.model, dtype=options.dtype))
    print(subject, machine(), sep="\n")
    if "drive" in options.only:
        drive_claims(subject)
    if "ceiling" in options.only:
        ceiling_claims(subject, options.fitted, options.held_out)
    if "gates" not in options.only:
        return

    published = next(
        (controllers for name, controllers in PUBLISHED.items() if name.lower() in options.model.lower()), []
    )
    controllers = {
        name: neurons.split(",") for name, neurons in (controller.split("=") for controller in options.controllers)
    }
    for name, neuron, _, _ in published:
        controllers.setdefault(name, []).append(neuron)
    rows = []
    for name, neurons in (controllers or dict.fromkeys(["operator", "language:zh"])).items():
        behavior = tw.behaviors.named(name)
        found = tw.find_windows(subject, neurons, behavior) if neurons else tw.discover(subject, behavior, controls=0)
        controller_claims(subject, behavior, found, options.controls)
        rows += [
            (*controller, *found.best().loc[controller[1], ["sign", "verdict", "trigger", "ceiling"]])
            for controller in published
            if controller[0] == name
        ]
    if rows:
        columns = [
            "behavior",
            "controller",
            "published trigger",
            "published ceiling",
            "sign",
            "verdict",
            "trigger",
            "ceiling",
        ]
        print(pd.DataFrame(rows, columns=columns).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
