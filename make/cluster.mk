.PHONY: test-cluster test-history bench-cluster

# The faults are made in a network, and with an /etc/hosts, that only this run sees.
OWN_NETWORK = PATH="$$PATH:/usr/sbin" unshare --map-root-user --net --mount

test-cluster: $(DEV_SETUP)  ## Faults under load. Needs etcd-server, iproute2 and nftables.
	$(OWN_NETWORK) $(BIN)/pytest -s tests/client/cluster/long_faults.py $(if $(ONLY),-k '$(ONLY)')

test-history: $(DEV_SETUP)  ## Random faults, and a check of every result. Takes SEED, MINUTES, and ONLY=list or etcd.
	$(OWN_NETWORK) $(BIN)/python -m tests.history $(if $(SEED),--seed $(SEED)) \
		$(if $(MINUTES),--minutes $(MINUTES)) $(if $(ONLY),--only $(ONLY))

bench-cluster: $(SETUP)  ## Scaling, loss, growth and placement. TRAFFIC=FILE runs a trace.
	$(BIN)/python -m benchmarks.cluster $(if $(TRAFFIC),--trace '$(TRAFFIC)') $(ONLY)
