# Torch is large, so it stays out of the main environment.
DEMO_LLM := .venv-demo-llm

.PHONY: demo-llm demo-attention

demo-llm: $(DEMO_LLM)/.installed  ## One process answers from another's prefill of a real model
	HF_HUB_DISABLE_TELEMETRY=1 $(DEMO_LLM)/bin/python examples/demo_llm.py

demo-attention: $(DEMO_LLM)/.installed  ## A real model answers about a document that stays on a node
	HF_HUB_DISABLE_TELEMETRY=1 $(DEMO_LLM)/bin/python examples/attend_on_the_node.py

$(DEMO_LLM)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_LLM)
	$(DEMO_LLM)/bin/pip install --quiet --editable . torch==2.13.0 'transformers>=5.19,<6'
	touch $@
