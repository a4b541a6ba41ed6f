import copy

import pytest

from pyzsl import GCMCF
from tests.synthetic import make_dataset


@pytest.fixture(scope="session")
def data():
    return make_dataset()


@pytest.fixture(scope="session")
def trained(data):
    return GCMCF(k=3, settings={"fallback": False}).fit(
        data.train_features, data.train_labels, data.attributes
    )


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)
