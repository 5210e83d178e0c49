from tests.client.cluster.conftest import command, join, stack  # noqa: F401
