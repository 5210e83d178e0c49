"""The `kvstore` command, with its load test, planner and simulator."""
