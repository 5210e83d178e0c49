"""What `demo`, `bench`, `replay` and `load` send to a store, and the processes that send it."""
