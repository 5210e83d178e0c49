.PHONY: bench-hit-rate

bench-hit-rate: $(SETUP)  ## Hit rates over an ideal LRU's, through real nodes. Takes TRAFFIC=FILE and FLAGS=.
	$(BIN)/python -m benchmarks.hit_rate $(TRAFFIC) $(FLAGS)
