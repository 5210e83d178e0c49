"""Adapters for inference engines. Each imports its engine, so this package imports none of them."""
