# Each target builds .venv itself. ARGS goes to the demo or to pytest.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CUDA := $(if $(shell command -v nvidia-smi),-e ".[cuda13]")
# "system" uses the MPI on the PATH, and "wheel" installs MPICH into .venv.
MPI ?= $(if $(shell command -v mpiexec),system,wheel)

.PHONY: demo test lint

demo: .venv/demo.stamp
	$(BIN)/python examples/demo.py $(ARGS)

test: lint .venv/mpi-$(MPI).stamp
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/demo.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[plot]" $(CUDA)
	touch $@

# curvlinops declares BackPACK and so torchvision, which the part used here never imports.
.venv/dev.stamp: .venv/demo.stamp requirements-dev.txt
	$(INSTALL) -e ".[compare,mpi]" -r requirements-dev.txt
	$(INSTALL) --no-deps curvlinops-for-pytorch
	touch $@

.venv/mpi-wheel.stamp: .venv/dev.stamp
	$(INSTALL) mpich
	rm -f .venv/mpi-*.stamp && touch $@

.venv/mpi-system.stamp: .venv/dev.stamp
	$(BIN)/python -m pip uninstall --quiet --quiet --yes mpich
	rm -f .venv/mpi-*.stamp && touch $@
