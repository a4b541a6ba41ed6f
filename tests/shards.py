"""`pytest -p tests.shards --shard 2/4` runs every fourth test, from the third on.

It shares tests among processes where pytest-xdist is not installed.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="INDEX/COUNT")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]
