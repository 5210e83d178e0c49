.PHONY: test-faults

ROUNDS ?= 200

test-faults: $(DEV_SETUP)  ## ROUNDS each of kill -9 and power cuts, and a long run of the state machine.
	CRASH_ROUNDS=$(ROUNDS) MACHINE_EXAMPLES=500 $(BIN)/pytest --numprocesses 2 --timeout 900 \
		tests/server/test_store_machine.py tests/server/flash/test_crashes.py \
		$(if $(ONLY),-k '$(ONLY)')
