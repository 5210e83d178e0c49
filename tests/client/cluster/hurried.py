"""A node that asks for a survey several times a second."""

from kvstore_server.cluster import sample
from kvstore_server.main import main
from tests.nodes import ForkedNode


class HurriedNode(ForkedNode):
    module = "tests.client.cluster.hurried"


if __name__ == "__main__":
    sample._EVERY_S = 0.2
    main()
