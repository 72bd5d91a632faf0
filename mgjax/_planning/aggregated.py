"""The coarse levels of a strict aggregation, as models."""

import numpy as np
import scipy.sparse as sp

from mgjax._core.convert import float_dtype
from mgjax._core.layout import pack
from mgjax._core.pytree import replaced
from mgjax._models.mrp import MRP
from mgjax._models.process import on_device
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning.building import require_mrp
from mgjax._planning.evaluation import check_hierarchy
from mgjax._planning.system import host_discount_and_leak


def coarse_models(mrp: MRP, hierarchy: Hierarchy) -> tuple[MRP, ...]:
    """`mrp` on each level, finest first. Lemma 4.3 of Ziv (2004).

    A coarse state is a group of states, and its transitions, reward and discount are their averages.
    Its I - γP is the level's operator. Every level must aggregate, as with `StrictAggregation()`.
    """
    require_mrp(mrp)
    check_hierarchy(hierarchy, mrp.num_states)
    models = [mrp]
    for depth, level in enumerate(hierarchy.levels[:-1]):
        assert level.interpolator is not None and level.restrictor is not None
        groups, average = level.interpolator.to_scipy(), level.restrictor.to_scipy()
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
    reward, (discount, _) = average @ np.asarray(mrp.reward), host_discount_and_leak(mrp)
    if discount.ndim:
        # A state's transitions count in proportion to its discount, unless its whole group has none.
        weights = np.where(groups @ (average @ discount) > 0, discount, 1)
        discount = np.minimum(average @ discount, 1)
        average = sp.diags_array(1 / (average @ weights)) @ average @ sp.diags_array(weights)
    layout, probabilities = pack(sp.csr_array(average @ mrp.to_scipy() @ groups), float_dtype())
    termination = (average @ np.asarray(mrp.termination)).astype(float_dtype())
    fields = on_device({"layout": layout, "probabilities": probabilities, "termination": termination})
    return replaced(mrp, **fields).replace(reward=reward, discount=discount)
