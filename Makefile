# make parity | test | test-quick | bench. Each builds .venv first, unless PYTHON names an environment to use as it is.
# ARGS goes to the command: make parity ARGS="--preset mlperf --dtype float16"

.PHONY: parity test test-quick bench setup hooks lint imports types pytest pytest-paddle2 test-install link
.NOTPARALLEL:

# Evaluated once, by the first recipe that needs it.
ifeq ($(PYTHON),)
PY = $(eval PY := $$(or $$(shell python3 scripts/environment.py python),$$(error set-up failed)))$(PY)
else
PY = $(PYTHON)
endif

# The link gives the source folders their installed names, so nothing needs to be installed.
export PYTHONPATH := $(CURDIR)/build/typed$(if $(PYTHONPATH),:$(PYTHONPATH))

has = "$(PY)" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$(1)'))"
# An environment of the user's own may lack a tool. In CI nothing is skipped.
skip = echo "SKIPPED: $(1)" >&2; test -z "$$CI"
PYTEST = OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} "$(PY)" -m pytest \
	$$($(call has,xdist) && echo --numprocesses=auto --maxprocesses=4 --dist=loadfile)

parity: setup
	"$(PY)" -m bert_parity.parity check --require torch-fused --require paddle-fused --require paddle-static $(ARGS)

test: lint imports types pytest pytest-paddle2

# The tests that cover the most for their time, from every part.
QUICK = tests/test_docs.py tests/fixtures/test_config.py tests/fixtures/test_matching.py \
	tests/fixtures/test_checkpoint.py tests/kernels/test_attention.py tests/kernels/test_linear.py \
	tests/kernels/test_norm.py tests/kernels/test_packing.py tests/encoders/pytorch/test_encoder.py \
	tests/encoders/pytorch/test_masks.py tests/encoders/paddle/test_dynamic.py tests/parity/test_oracle.py \
	tests/parity/test_comparison.py tests/parity/test_reports.py tests/parity/test_reference.py

test-quick: lint imports
	@$(PYTEST) -m "not hub and not gpu" $(QUICK) $(ARGS)

hooks: setup
	"$(PY)" -m pre_commit install

bench: setup
	"$(PY)" -m benchmarks $(ARGS)

setup: link
	@"$(PY)" -c ""

link:
	@mkdir -p build/typed && ln -sfn ../.. build/typed/bert_parity

lint: setup
	@if $(call has,ruff); then "$(PY)" -m ruff check . && "$(PY)" -m ruff format --check .; \
	else $(call skip,lint: ruff is not installed); fi

# The contracts are in pyproject.toml.
imports: setup
	@if $(call has,importlinter); then \
	  "$(PY)" -c "from importlinter.cli import lint_imports_command as main; main()" --no-cache --no-logo; \
	else $(call skip,imports: import-linter is not installed); fi

# mypy refuses a search path that is also on PYTHONPATH.
types: setup
	@if $(call has,mypy); then \
	  PYTHONPATH= "$(PY)" -m mypy $(foreach part,kernels fixtures encoders parity,-p bert_parity.$(part)) -m scripts.environment; \
	else $(call skip,types: mypy is not installed); fi

pytest: setup
	@$(PYTEST) $(ARGS)

# Status 5 is pytest's "nothing selected", which only ARGS can excuse.
pytest-paddle2: setup
	@folder=$$(python3 scripts/environment.py paddle2 "$(PY)") || exit; \
	if [ -n "$$folder" ]; then \
	  export PYTHONPATH="$$folder:$$PYTHONPATH"; \
	  "$(PY)" -c "import paddle; print('Paddle', paddle.__version__); assert paddle.__version__ == '2.6.2'" && \
	  { $(PYTEST) -m "paddle and not install" $(ARGS) $(if $(ARGS),|| test $$? = 5); }; \
	else $(call skip,the tests under Paddle 2.6.2: they need .venv and a package index); fi

test-install: setup
	"$(PY)" -m pytest -m install tests/test_install.py $(ARGS)
