.PHONY: test-faults

ROUNDS ?= 200
EXAMPLES ?= 500

test-faults: $(DEV_SETUP)  ## ROUNDS each of kill -9 and power cuts, and EXAMPLES of the state machine.
	CRASH_ROUNDS=$(ROUNDS) MACHINE_EXAMPLES=$(EXAMPLES) $(BIN)/pytest --numprocesses 2 --timeout 1800 \
		tests/server/test_store_machine.py tests/server/flash/test_crashes.py
