"""Attention over stored blocks. The `attender` admits a call, and feeds the `scan`."""
