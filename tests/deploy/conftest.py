import os

# Three servers share the cores, and no setting of the caller's should reach them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
for name in [x for x in os.environ if x.startswith("ATTND_") and x != "ATTND_BIN"]:
    del os.environ[name]

import pytest  # noqa: E402

from cluster import Cluster  # noqa: E402


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)
