"""How much work the node takes on, and in what order. docs/admission.md explains the rules.

The gate is a plain object without I/O, and the time is an argument.
"""
