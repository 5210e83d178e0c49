"""What a node takes from its host: memory, CPUs and ports."""
