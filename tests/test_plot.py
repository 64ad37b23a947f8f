"""The report's pictures stay legible with many classes and bands."""

import numpy as np
import pytest

from fastconv import plot


@pytest.mark.parametrize(("classes", "named"), [(3, 3), (120, 120), (5000, 150)])
def test_classes_are_named_without_overlap(classes, named):
    truth = np.array([f"class {index:04}" for index in range(classes)])
    figure = plot.confusion_matrix(truth, np.r_[truth[:-1], truth[:1]])
    figure.draw_without_rendering()
    labels = figure.axes[0].get_yticklabels()
    assert (len(labels), labels[-1].get_text()) == (named, truth[-1])  # the one mistake is among them
    assert not labels[0].get_window_extent().overlaps(labels[1].get_window_extent())


@pytest.mark.parametrize("bands", [1, 3, 13])
def test_the_maps_that_are_shown_are_not_the_empty_ones(bands):
    rng = np.random.default_rng(0)
    image, maps = np.ma.masked_less(rng.random((12, 12, bands)), 0.02), np.zeros((400, 9, 9))
    maps[-36:] = rng.random((36, 9, 9))
    assert np.ma.mean(plot.feature_maps(image, maps).axes[1].images[0].get_array() > 0) > 0.9


def test_a_filter_of_many_bands_is_a_row_of_tiles():
    weight = np.zeros((200, 13, 5, 5))
    weight[0, 12] = 1
    sheet = plot.filters(weight).axes[0].images[0].get_array()
    assert [row.tolist() for row in np.nonzero(sheet[1::6, 1::6] == 1)[:2]] == [[0], [12]]


def test_predictions_have_a_panel_and_a_score_for_each_target():
    truth = np.array([[0, 0], [1, 1], [2, 2]])
    figure = plot.predictions(truth, [[0, 1], [1, 1], [2, 1]], ["$a", "b"])
    assert [axes.get_title() for axes in figure.axes] == ["$a: R² 1.000", "b: R² 0.000"]
