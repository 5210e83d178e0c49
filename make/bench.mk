.PHONY: bench

PEERS := .peers/.installed
# Mooncake listens on every address by default, so the run gets a network with only loopback.
ALONE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' --

bench: $(PEERS)  ## Time a node beside Mooncake Store, Valkey and fio. ONLY=name runs one table.
	PATH="$(CURDIR)/.peers/bin:$(CURDIR)/$(BIN):$$PATH" $(ALONE) $(BIN)/python -m benchmarks $(ONLY)

$(PEERS): $(SETUP) benchmarks/install-peers
	benchmarks/install-peers
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@
