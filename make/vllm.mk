# The engines' environment has the oldest vLLM that we allow. The newest goes in a folder of its
# own, ahead of it on the path. It comes without its dependencies, which need CUDA: its engine core,
# scheduler and config import with those of the oldest, though it cannot run a model.
VLLM_NEWEST := .venv-vllm-newest
VLLM_NEWEST_SETUP := $(VLLM_NEWEST)/.installed
VLLM_NEWEST_TESTS := $(addprefix tests/engines/test_vllm_,async.py codec.py config.py \
	deciding.py events.py guest.py handover.py keeping.py keys.py media.py offloading.py weights.py \
	widths.py)

.PHONY: test-vllm-newest

test-vllm-newest: $(VLLM_NEWEST_SETUP)  ## Test the connector with the newest vLLM, without a model
	VLLM_TARGET_DEVICE=cpu PYTHONPATH=$(CURDIR)/$(VLLM_NEWEST) \
		$(ENGINES)/bin/pytest $(VLLM_NEWEST_TESTS)

# For the versions between those two, as in `make test-tier-vllm-0.34.0`.
test-tier-vllm-%: $(ENGINES_SETUP)
	$(ENGINES_INSTALL) --no-deps --target .venv-vllm-$* vllm==$*
	VLLM_TARGET_DEVICE=cpu PYTHONPATH=$(CURDIR)/.venv-vllm-$* \
		$(ENGINES)/bin/pytest tests/engines/test_vllm_offloading.py

$(VLLM_NEWEST_SETUP): make/vllm-newest.txt | $(ENGINES_SETUP)
	rm -rf $(VLLM_NEWEST)
	$(ENGINES_INSTALL) --no-deps --target $(VLLM_NEWEST) -r $<
	touch $@
