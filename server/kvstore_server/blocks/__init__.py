"""The life of a block: its states, and the holds, pins and loans that keep it in RAM."""
