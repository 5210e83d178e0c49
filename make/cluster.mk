.PHONY: test-cluster bench-cluster

# The faults are made in a network, and with an /etc/hosts, that only this run sees.
test-cluster: $(DEV_SETUP)  ## Faults under load. Needs etcd-server, iproute2 and nftables.
	PATH="$$PATH:/usr/sbin" unshare --map-root-user --net --mount \
		$(BIN)/pytest -s tests/client/cluster/long_faults.py $(if $(ONLY),-k '$(ONLY)')

bench-cluster: $(SETUP)  ## Scaling, loss, growth and placement. TRAFFIC=FILE runs a trace.
	$(BIN)/python -m benchmarks.cluster $(if $(TRAFFIC),--trace '$(TRAFFIC)') $(ONLY)
