import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PYZSL_DATA"):
        pytest.skip("PYZSL_DATA is not set")
    return Path(os.environ["PYZSL_DATA"]).resolve()
