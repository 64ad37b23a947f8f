import numpy as np
import pytest

from fastconv import ufldl


def forward_pass(images, patch_dim, W, b, zca_white, mean_patch, image, row, column):
    patch = images[row : row + patch_dim, column : column + patch_dim, :, image].ravel(order="F")
    return 1 / (1 + np.exp(-(W @ (zca_white @ (patch - mean_patch)) + b)))


@pytest.fixture
def features():
    rng = np.random.default_rng(0)
    return rng.normal(0, 0.2, (21, 48)), rng.normal(size=21), rng.normal(0, 0.5, (48, 48)), rng.random(48)


def test_convolution_is_the_forward_pass_on_each_patch(isa, features):
    images = np.random.default_rng(1).random((13, 17, 3, 2))
    maps = ufldl.cnn_convolve(4, 21, images, *features)
    assert maps.shape == (21, 2, 10, 14)
    for at in np.ndindex(maps.shape[1:]):
        np.testing.assert_allclose(maps[:, *at], forward_pass(images, 4, *features, *at), rtol=0, atol=1e-9)


def test_the_exercise_check_on_real_images(data_dir):
    features = ufldl.load_features(data_dir / "ufldl" / "STL10Features.mat")
    images = np.load(data_dir / "stl10-64" / "train_0.npz")["images"][:8].transpose(1, 2, 3, 0) / 255
    maps = ufldl.cnn_convolve(8, 400, images, *features)
    for at in np.random.default_rng(0).integers(0, (8, 57, 57), (1000, 3)):
        np.testing.assert_allclose(maps[:, *at], forward_pass(images, 8, *features, *at), rtol=0, atol=1e-9)


def test_the_exercise_check_of_pooling():
    maps = np.arange(1.0, 65).reshape(1, 1, 8, 8, order="F")
    assert ufldl.cnn_pool(4, maps)[0, 0].tolist() == [[14.5, 46.5], [18.5, 50.5]]
    assert ufldl.cnn_pool(3, maps, "max")[0, 0].tolist() == [[19, 43], [22, 46]]


def test_the_bank_fuses_both_steps(features):
    images = np.random.default_rng(1).random((13, 17, 3, 2))
    pooled = ufldl.cnn_pool(3, ufldl.cnn_convolve(4, 21, images, *features))
    fused = ufldl.filter_bank(4, *features, pool_dim=3)(images.transpose(3, 2, 0, 1).astype(np.float32))
    assert fused.dtype == np.float32
    np.testing.assert_allclose(fused.swapaxes(0, 1), pooled, atol=2e-6)


def test_features_load_in_matlab_order(features, tmp_path):
    io = pytest.importorskip("scipy.io")
    W, b, zca_white, mean_patch = features
    theta = np.r_[W.ravel(order="F"), np.zeros(W.size), b, np.zeros(48)]
    saved = {"optTheta": theta[:, None], "ZCAWhite": zca_white, "meanPatch": mean_patch[:, None]}
    io.savemat(tmp_path / "good.mat", saved)
    for loaded, expected in zip(ufldl.load_features(tmp_path / "good.mat"), features, strict=True):
        np.testing.assert_array_equal(loaded, expected)
    io.savemat(tmp_path / "bad.mat", {"optTheta": theta})
    with pytest.raises(ValueError, match=r"bad\.mat.*ZCAWhite"):
        ufldl.load_features(tmp_path / "bad.mat")


def test_misplaced_axes_are_named(features):
    with pytest.raises(ValueError, match=r"\(rows, columns, 3, images\).*\(2, 3, 13, 17\)"):
        ufldl.cnn_convolve(4, 21, np.zeros((2, 3, 13, 17)), *features)
