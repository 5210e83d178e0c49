.PHONY: bench-compression

# The model is fetched first, since the run has a network with only loopback, which it slows down.
bench-compression: $(ENGINES_SETUP)  ## What the lossless codec gains and costs. TRAFFIC=trace.jsonl
	$(ENGINES)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include model.safetensors
	HF_HUB_OFFLINE=1 $(ALONE) $(ENGINES)/bin/python -m benchmarks.compression $(ONLY) \
		$(addprefix --trace ,$(TRAFFIC))
