.PHONY: test-deploy

# It runs as root, as a container engine does, to start each program as the user that its file names.
test-deploy: $(DEV_SETUP)  ## Run what docker/ contains. docs/operations.md lists the tools it needs.
	$(if $(filter 0,$(shell id -u)),,sudo --preserve-env) env PATH="$$PATH:/usr/sbin" \
		$(BIN)/pytest -p no:cacheprovider tests/deploy $(if $(ONLY),-k '$(ONLY)')
