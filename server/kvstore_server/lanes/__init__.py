"""Lanes move bytes between clients and the Store. They hold no rule of their own."""
