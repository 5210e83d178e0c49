"""Hit rates without bytes, from the index and the policies that a node runs."""
