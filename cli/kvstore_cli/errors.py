"""How a command fails."""


class CommandError(Exception):
    """Ends the command with status 1, and this message as one line."""


class PlanError(Exception):
    """Why `kvstore plan` has no plan, in one line."""
