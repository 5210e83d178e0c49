"""The store on one GPU, beside a pinned copy, vLLM's CPU offloading, and vLLM alone.

`make bench-gpu` runs it, and docs/gpu.md explains its figures.
"""
