"""How often `diagnose` names the cause that was planted in a simulated node.

python -m benchmarks.verdicts [FIRST_SEED] [FLEETS]

"""

import sys
import tempfile
from collections import Counter

from tests.capacity.fleets import HELD_OUT_SEEDS, judged
from tests.support.books import Books


def main(first_seed=HELD_OUT_SEEDS.start, fleets=200):
    with tempfile.TemporaryDirectory() as folder:
        nodes = judged(Books(folder), range(first_seed, first_seed + fleets))
    for (planted, found), count in sorted(Counter((node.verdict, row["verdict"]) for node, row in nodes).items()):
        print(f"{planted:16} -> {found:16} {count:4}")
    right = sum(node.verdict == row["verdict"] for node, row in nodes)
    healthy = [row["verdict"] for node, row in nodes if node.verdict == "healthy"]
    flagged = sum(verdict != "healthy" for verdict in healthy)
    print(f"Right: {right} of {len(nodes)} nodes in {fleets} fleets ({right / len(nodes):.1%})")
    print(f"Healthy nodes flagged: {flagged} of {len(healthy)} ({flagged / len(healthy):.1%})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
