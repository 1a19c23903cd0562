"""Fixtures: `pools(size)` is a running group of that size, and `pool` each of 2, 3 and 4 ranks."""

import pytest
from rank_pool import RankPool


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    running = {}

    def pool_of(size):
        if size not in running:
            running[size] = RankPool(size, tmp_path_factory.mktemp("ranks"))
        return running[size]

    yield pool_of
    for pool in running.values():
        pool.close()


@pytest.fixture(params=[2, 3, 4], ids="{} ranks".format)
def pool(request, pools):
    return pools(request.param)
