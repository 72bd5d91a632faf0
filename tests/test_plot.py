import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import plot


def test_the_first_axis_runs_across_and_nodes_are_centred():
    (image,) = plot.values(mg.Grid([0, 10], [2, 20], (3, 2)), np.arange(6)).images
    assert_array_equal(image.get_array(), [[0, 2, 4], [1, 3, 5]])
    assert image.origin == "lower" and list(image.get_extent()) == [-0.5, 2.5, 5, 25]


def test_a_soft_policy_shows_its_likeliest_action():
    (image,) = plot.policy(mg.Lattice((2, 1)), [[0.1, 0.9], [0.6, 0.4]], names=["stay", "go"]).images
    assert_array_equal(image.get_array(), [[1, 0]])
    assert [label.get_text() for label in image.colorbar.ax.get_yticklabels()] == ["stay", "go"]


def test_curves_show_the_mean_and_its_band():
    axes = plot.curves([1, 2], [[0, 1], [2, 1]])
    assert_allclose(axes.lines[0].get_ydata(), [1, 1])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(2.96, abs=1e-3)


def test_a_space_needs_two_axes():
    with pytest.raises(ValueError, match="two axes"):
        plot.values(mg.Lattice(4), np.zeros(4))
