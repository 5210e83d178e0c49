.PHONY: test-faults

test-faults: $(DEV_SETUP)  ## 200 rounds each of kill -9 and power cuts, and a long run of the state machine.
	CRASH_ROUNDS=200 MACHINE_EXAMPLES=500 $(BIN)/pytest --timeout 900 \
		tests/server/flash tests/server/test_store_machine.py
