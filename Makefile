PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The four source folders under their import names, for tools that read files and not metadata.
LINKED := .venv/linked
SERVERS := .venv/servers

.PHONY: install install-gpu demo test test-cluster test-wheel lint docs bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,server]'
	touch $@

# The two FAISS packages install the same folder, so one has to go first.
install-gpu: install
	$(BIN)/pip uninstall --quiet --yes faiss-cpu faiss-gpu
	$(BIN)/pip install --quiet --constraint constraints.txt faiss-gpu

demo: install
	$(BIN)/gigamil demo

test: install
	$(BIN)/pytest

$(SERVERS)/bin/weed: | $(INSTALLED)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(SERVERS) --channel conda-forge \
		--override-channels seaweedfs etcd kubernetes-server kubernetes-client

test-cluster: install $(SERVERS)/bin/weed
	PATH="$$PATH:$(CURDIR)/$(SERVERS)/bin" $(BIN)/pytest tests/cluster

test-wheel: install
	$(BIN)/pytest tests/wheel

docs: install
	$(BIN)/python -P -m gigamil.jobs.reference > docs/config.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(LINKED)/gigamil
	ln -sf ../../../data ../../../distributed ../../../jobs ../../../models $(LINKED)/gigamil/
	cd $(LINKED) && ../bin/mypy --config-file ../../pyproject.toml --package gigamil
	PYTHONPATH=$(LINKED) $(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python tests/benchmarks/selection.py
	$(BIN)/python tests/benchmarks/steps.py
	$(BIN)/python tests/benchmarks/cross_validation.py
	$(BIN)/python tests/benchmarks/slides.py
	$(BIN)/python tests/benchmarks/waiting.py
