.PHONY: bench-attention bench-compression

# The model is fetched first, since a run has a network with only loopback, which it slows down.
FETCH_MODEL := $(ENGINES)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
	--include '*.json' --include model.safetensors

bench-attention: $(ENGINES_SETUP)  ## Time attention on the node. ONLY=name runs one table.
	$(FETCH_MODEL)
	HF_HUB_OFFLINE=1 $(ALONE) $(ENGINES)/bin/python -m benchmarks.attention $(ONLY)

bench-compression: $(ENGINES_SETUP)  ## What the lossless codec gains and costs. TRAFFIC=trace.jsonl
	$(FETCH_MODEL)
	HF_HUB_OFFLINE=1 $(ALONE) $(ENGINES)/bin/python -m benchmarks.compression $(ONLY) \
		$(addprefix --trace ,$(TRAFFIC))
