.PHONY: soak

MINUTES ?= 20

soak: $(DEV_SETUP)  ## Random faults under verified load. SEED=N repeats them; PLAIN=1 leaves out TLS.
	$(BIN)/python -m tests.soak --minutes $(MINUTES) $(if $(SEED),--seed $(SEED)) $(if $(PLAIN),--plain)
