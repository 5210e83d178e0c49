.PHONY: bench-load bench-load-engines

bench-load: $(SETUP)  ## Fit the modelled GPU, then run the white paper's ramp. ARGS go to kvstore load.
	mkdir -p build
	$(BIN)/python -m benchmarks.load_fit
	$(BIN)/kvstore load --output build/load-modelled $(ARGS)

bench-load-engines: $(ENGINES_SETUP)  ## The ramp on two real vLLM servers, on the CPU
	mkdir -p build
	$(ENGINES)/bin/python -m benchmarks.load_engines --output build/load-engines $(ARGS)
