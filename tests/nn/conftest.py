import pytest

from pyzsl.nn import _at_origin, _fused, _index, _runner, _tables, _tiled
from tests.ops.support import threads


@pytest.fixture(autouse=True)
def one_thread():
    with threads(1):
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """Every loop over tiles or batches then takes several turns."""
    monkeypatch.setattr(_tables, "_TILE_NUMBERS", 1)
    monkeypatch.setattr(_tables, "_LEAST_TILE_ROWS", 150)
    monkeypatch.setattr(_index, "_BLOCK", 1)
    monkeypatch.setattr(_index, "_LEAST_STEP", 170)
    monkeypatch.setattr(_fused, "_BATCH", 8)
    monkeypatch.setattr(_fused, "_DISTANCES", 8 * 110)
    monkeypatch.setattr(_runner, "_BLOCK", 1)
    monkeypatch.setattr(_tiled, "_BATCH", 8)
    monkeypatch.setattr(_at_origin, "_BLOCK", 64 * 130)
