.PHONY: bench-hit-rate

bench-hit-rate: $(SETUP)  ## Hit rates beside LRU, through real nodes. TRAFFIC=FILE runs a trace.
	$(BIN)/python -m benchmarks.hit_rate $(TRAFFIC)
