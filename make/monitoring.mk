.PHONY: test-monitoring bench-metrics bench-trace

test-monitoring: $(DEV_SETUP)  ## The dashboard and the alerts, with a real Prometheus. Needs prometheus.
	promtool test rules tests/monitoring/alerts.yml
	$(BIN)/pytest tests/monitoring/long_prometheus.py

bench-metrics: $(SETUP)  ## What the metrics cost.
	$(BIN)/python -m benchmarks.metrics

bench-trace: $(SETUP)  ## What recording a trace costs.
	$(BIN)/python -m benchmarks.tracing
