import re

import pytest
from pictures import stripes, write_folder
from systems import slashed

from fastconv import learn
from fastconv.cli import main
from fastconv.datasets import dataset

IMAGES, LABELS = stripes(20)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert status == 0, output.err
        return type(output)(*map(slashed, output))

    return run


@pytest.fixture
def fails(capsys):
    def fails(pattern, *arguments):
        assert main([str(argument) for argument in arguments]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert re.search(pattern, slashed(line)), line

    return fails


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Work in a folder that holds data/ and model.npz, in batches of four images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dataset, "_BATCH_IMAGES", 4)
    model = learn.make_classifier(random_state=0).set_params(features__n_filters=8)
    learn.save(model.fit(IMAGES, LABELS), "model.npz")
    return sorted(write_folder(tmp_path / "data", IMAGES, LABELS))
