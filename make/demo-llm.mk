# Torch is large, so it stays out of the main environment.
DEMO_LLM := .venv-demo-llm

.PHONY: demo-llm

demo-llm: $(DEMO_LLM)/.installed  ## One process answers from another's prefill of a real model
	HF_HUB_DISABLE_TELEMETRY=1 $(DEMO_LLM)/bin/python examples/demo_llm.py

$(DEMO_LLM)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_LLM)
	$(DEMO_LLM)/bin/pip install --quiet --editable . torch==2.13.0 'transformers>=5.19,<6'
	touch $@
