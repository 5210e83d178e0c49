# On a GPU the benchmark runs the newest vLLM that we allow. On a CPU it runs the tests' build.
DEVICE := cuda
GPU := .venv-gpu
BENCH_GPU_ENV := $(if $(filter cpu,$(DEVICE)),$(ENGINES),$(GPU))

.PHONY: bench-gpu

# vLLM compiles kernels with commands from its environment, so that must be in the PATH.
bench-gpu: $(BENCH_GPU_ENV)/.installed  ## Check and time the store on one GPU. Takes MODEL=, DEVICE=cpu.
	PATH="$(abspath $(BENCH_GPU_ENV))/bin:$$PATH" $(BENCH_GPU_ENV)/bin/python -m benchmarks.gpu \
		--device $(DEVICE) $(if $(MODEL),--model '$(MODEL)')

$(GPU)/.installed: pyproject.toml make/vllm-newest.txt
	$(PYTHON) -m venv $(GPU)
	$(GPU)/bin/pip install --quiet uv
	$(GPU)/bin/uv pip install --python $(GPU)/bin/python --compile-bytecode \
		-e . -r make/vllm-newest.txt hypothesis pytest pytest-timeout
	touch $@
