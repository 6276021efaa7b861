"""The ranker races in docs/rankers.md. Usage: python benchmarks/race.py [DTYPE]"""

import sys

from common import MEDIUM, machine

import tl_window as tw

RANKERS = ["gradient", "delta_a", "screen", "write_cosine", "normalized_gradient", "relp", "cascade_probe"]
KNOWN = {"operator": "L21/F2122", "language:zh": "L23/F2501", "numbered_list": "L24/F1829"}

if __name__ == "__main__":
    subject = tw.calibrate(tw.load(MEDIUM, dtype=sys.argv[1] if sys.argv[1:] else None))
    print(machine())
    for name, known in KNOWN.items():
        result = tw.compare(
            subject, tw.behaviors.named(name), k=8, rankers="all" if name == "operator" else RANKERS, known=[known]
        )
        ranks = result.tables["ranks"].pivot(index="ranker", columns="target", values="rank")
        print(
            result,
            result.to_frame()[["ranker", "forward", "backward", "rollouts"]]
            .join(ranks, on="ranker")
            .to_string(index=False),
            sep="\n",
        )
        print(result.funnel.query("ranker == 'screen'").to_string(index=False), flush=True)
        result.save(f"race-{name.replace(':', '-')}.parquet")
