# The engines pin much of what they import, so they get an environment of their own.
ENGINES := .venv-engines
ENGINES_SETUP := $(ENGINES)/.installed
# uv can leave out a dependency, which pip cannot. It does not read pip's settings by itself.
ENGINES_INSTALL := $(ENGINES)/bin/uv pip install --quiet --python $(ENGINES)/bin/python \
	--compile-bytecode $(addprefix --find-links ,$(PIP_FIND_LINKS))

.PHONY: test-engines bench-engines bench-routers

test-engines: $(ENGINES_SETUP)  ## Test the adapters with real engines, on the CPU
	$(ENGINES)/bin/pytest --numprocesses 2 --dist loadfile tests/engines

bench-engines: $(ENGINES_SETUP)  ## Time each adapter, and vLLM with the store and without it
	benchmarks/install-peers
	$(ENGINES)/bin/python -m benchmarks.adapters
	$(ENGINES)/bin/python -m benchmarks.widths
	$(ENGINES)/bin/python -m benchmarks.offloading
	$(ENGINES)/bin/python -m benchmarks.sglang_widths
	$(ENGINES)/bin/python -m benchmarks.engines

bench-routers: $(ENGINES_SETUP)  ## Compare Dynamo's indexer with the store, and time the events
	$(ALONE) $(ENGINES)/bin/python -m benchmarks.routers $(ONLY)

$(ENGINES_SETUP): pyproject.toml make/engines.mk make/engines.txt make/engines-overrides.txt
	python3 -m venv $(ENGINES)
	$(ENGINES)/bin/pip install --quiet uv
	$(ENGINES_INSTALL) -e . -r make/engines.txt --override make/engines-overrides.txt
	@# SGLang runs only on a GPU, but its storage interface and host pool import anywhere.
	$(ENGINES_INSTALL) --no-deps sglang==1.0.1
	@# Dynamo's indexer is compiled, and needs none of the packages that Dynamo would downgrade.
	$(ENGINES_INSTALL) --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
	touch $@
