from tests.processes.conftest import cluster  # noqa: F401
