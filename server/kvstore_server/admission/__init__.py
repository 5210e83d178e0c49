"""How much work the node takes on, and in what order. docs/admission.md explains the rules.

These are plain objects without I/O, and the time is an argument.
"""
