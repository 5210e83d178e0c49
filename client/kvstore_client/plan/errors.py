"""Why there is no plan."""


class PlanError(Exception):
    """The message is one line, with the cause."""
