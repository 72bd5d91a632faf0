"""The coarse levels of a strict aggregation, as models."""

import numpy as np
import scipy.sparse as sp

from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy
from mgjax._sparse.convert import as_csr


def coarse_models(mrp: MRP, hierarchy: Hierarchy) -> tuple[MRP, ...]:
    """`mrp` on each level, finest first. Lemma 4.3 of Ziv (2004).

    A coarse state is a group of states, and its transitions, reward and discount are their averages.
    Its I - γP is the level's operator. Every level must aggregate, as with `StrictAggregation()`.

    Args:
        mrp: the finest chain.
        hierarchy: one that was built for it.

    Returns:
        A tuple with an `MRP` for each level.

    Examples:
        >>> walk = problems.random_walk(64)
        >>> pairs = mg.build_hierarchy(walk, mg.StrictAggregation(), max_levels=2)
        >>> [chain.num_states for chain in mg.coarse_models(walk, pairs)]
        [64, 32]
    """
    require_mrp(mrp)
    check_hierarchy(hierarchy, mrp.num_states)
    models = [mrp]
    for depth, transfers in enumerate(zip(hierarchy.interpolators, hierarchy.restrictors, strict=True)):
        groups, average = (as_csr(part, "hierarchy") for part in transfers)
        if not (
            np.all(np.diff(groups.indptr) == 1)
            and np.all(groups.data == 1)
            and np.allclose(average.sum(axis=1), 1)
        ):
            raise ValueError(
                f"Level {depth} does not average over groups of states. Build with StrictAggregation()."
            )
        models.append(_averaged(models[-1], groups, sp.diags_array(1 / average.sum(axis=1)) @ average))
    return tuple(models)


def _averaged(mrp: MRP, groups: sp.csr_array, average: sp.csr_array) -> MRP:
    dynamics = mrp.dynamics
    reward, complement = average @ mrp.rewards.exact(), dynamics.complement.exact()
    if complement.ndim:
        # A state's transitions count in proportion to its discount, unless its whole group has none.
        weights = np.where(groups @ (average @ (1 - complement)) > 0, 1 - complement, 1)
        complement = np.minimum(average @ complement, 1)
        average = sp.diags_array(1 / (average @ weights)) @ average @ sp.diags_array(weights)
    transition, termination = average @ mrp.to_scipy() @ groups, average @ dynamics.termination.exact()
    return MRP(transition, reward, None, mrp.substochastic, termination=termination, complement=complement)
