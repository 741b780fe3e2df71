import pytest

from tests.processes.harness import Cluster


@pytest.fixture
def cluster(tmp_path):
    """Starts processes in the test's folder, and ends those that the test leaves running."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
