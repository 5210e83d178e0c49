"""The life of a block: its states, and the holds and pins that keep it where it is."""
