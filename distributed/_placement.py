"""Assign work to ranks."""

from collections.abc import Hashable, Sequence

PLACEMENTS = ("all", "layer", "root")


def assign(
    placement: str, costs: Sequence[int], layers: Sequence[Hashable], ranks: int
) -> list[int]:
    """Return the rank of each job: costliest first, each to the rank with the least so far.

    ``"all"`` places single jobs, ``"layer"`` keeps the jobs of one layer together, and ``"root"``
    gives everything to rank 0.
    """
    bundles: dict[Hashable, list[int]] = {}
    for job, layer in enumerate(layers):
        bundles.setdefault(layer if placement == "layer" else job, []).append(job)
    loads = [0] * (1 if placement == "root" else min(ranks, len(bundles)))
    owners = [0] * len(costs)
    for jobs in sorted(bundles.values(), key=lambda jobs: -sum(costs[job] for job in jobs)):
        rank = loads.index(min(loads))
        for job in jobs:
            owners[job] = rank
            loads[rank] += costs[job]
    return owners
