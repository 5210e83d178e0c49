.PHONY: soak

soak: $(DEV_SETUP)  ## Random faults under verified load. SEED=N repeats them; PLAIN=1 leaves out TLS.
	$(BIN)/python -m tests.soak $(if $(MINUTES),--minutes $(MINUTES)) $(if $(SEED),--seed $(SEED)) $(if $(PLAIN),--plain)
