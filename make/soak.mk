.PHONY: soak

MINUTES ?= 20

soak: $(DEV_SETUP)  ## Three nodes under verified load and random faults. SEED=N repeats the faults.
	$(BIN)/python -m tests.soak --minutes $(MINUTES) $(if $(SEED),--seed $(SEED))
