.PHONY: fuzz

FUZZ_S ?= 60
FUZZ_SETUP := .venv/.installed-fuzz

# What each run learns stays in build/fuzz, and so does any input that fails.
fuzz: $(FUZZ_SETUP)  ## Fuzz the parsers of drives, requests and replies. ONLY=name runs one target.
	set -e; for target in $(or $(ONLY),parsers drives requests replies); do \
		mkdir -p build/fuzz/$$target; \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(FUZZ_S) -timeout=30 -max_len=1024 \
			-len_control=0 -artifact_prefix=build/fuzz/$$target- build/fuzz/$$target; \
	done

$(FUZZ_SETUP): $(DEV_SETUP)
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	touch $@
