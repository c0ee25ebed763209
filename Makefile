# Each target builds .venv and the kernels itself. ARGS goes to the demo or to pytest.
PYTHON ?= python3
BIN := .venv/bin
# Python compiles the few modules that are imported, once, in far less time than pip takes for all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
CUDA := $(if $(shell command -v nvidia-smi),-e ".[cuda13]")
# "system" uses the MPI on the PATH, and "wheel" installs MPICH into .venv.
MPI ?= $(if $(shell command -v mpiexec),system,wheel)
NATIVE := setup.py $(wildcard kernels/*.h kernels/cpu/*.cpp kernels/cpu/*.h)
# As in setup.py, but with warnings as errors.
FLAGS := -std=c++17 -ffp-contract=fast -fopenmp-simd -fno-math-errno -fno-trapping-math \
	-Wall -Wextra -Werror
STRICT := $(FLAGS) -shared -fPIC kernels/cpu/*.cpp

# Each names a private function of torch, or a way of being called that its releases have changed.
QUICK := tests/test_private_names.py tests/test_dense_layers.py tests/scenarios/test_sharing.py \
	tests/test_reserve_paths.py::test_narrow_types tests/test_products.py::test_products_inside_a_checkpoint \
	tests/test_products.py::test_the_native_step_of_a_found_block_equals_its_twin \
	tests/scenarios/test_generic.py::test_compiled_code_runs_at_every_step_in_two_graphs \
	tests/scenarios/test_state.py::test_export_while_the_optimizer_watches \
	tests/scenarios/test_precision.py::test_the_same_where_the_host_does_not_read_the_overflow
ARM_TESTS := (sweep and oracle and (lstm_proj or gru_variant)) or (oracle and gru_cell) or moments or twins
ZIG := -Wno-unused-command-line-argument  # It adds flags of its own.

.DELETE_ON_ERROR:
.PHONY: demo test lint docs native arm cross wheel frameworks torch-oldest torch-newest

demo: .venv/demo.stamp
	$(BIN)/python examples/demo.py $(ARGS)

test: lint .venv/mpi-$(MPI).stamp
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/dev.stamp
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

torch-oldest torch-newest: torch-%: .venv/dev.stamp build/torch-%.stamp
	PYTHONPATH=build/$@ $(BIN)/python -c "import torch; print('torch', torch.__version__)"
	PYTHONPATH=build/$@ $(BIN)/python -m pytest --quiet $(QUICK) $(ARGS)

PIP := $(PYTHON) -m pip install --quiet --no-compile --no-cache-dir --upgrade
build/torch-newest.stamp:
	$(PIP) --target build/torch-newest torch
	touch $@

# It must load CUDA's libraries, though no test calls them. The newest torch's are of the same major
# version, and save gigabytes.
build/torch-oldest.stamp: build/torch-newest.stamp
	$(PIP) --target build/torch-oldest --no-deps "torch==2.11.*"
	ln -sfn ../torch-newest/nvidia build/torch-oldest/nvidia
	touch $@

wheel: .venv/dev.stamp
	PYTHON=$(abspath $(BIN))/python .ci/wheel

# Needs GCC.
native: .venv/dev.stamp build/sanitized.so
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest tests/kernels -m native \
	--library build/sanitized.so $(ARGS)

build/sanitized.so: $(NATIVE)
	mkdir -p build
	g++ -O1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all $(STRICT) -o $@

# Needs Debian's g++-aarch64-linux-gnu and qemu-user. The larger problems would take minutes.
arm: .venv/dev.stamp build/arm.so build/arm-guest
	$(BIN)/python -m pytest --quiet tests/kernels -m native -k "$(ARM_TESTS)" \
	--library build/arm.so --emulator "qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm-guest" $(ARGS)

build/arm-guest: tests/kernels/guest.c
	mkdir -p build
	aarch64-linux-gnu-gcc -O1 -Wall -Wextra -Werror $< -o $@

# Compiles, and neither links nor runs.
cross: build/x86_64-windows-gnu.o build/aarch64-macos.o

build/%.o: $(NATIVE) | .venv/zig.stamp
	mkdir -p build
	for file in kernels/cpu/*.cpp; do \
	$(BIN)/python -m ziglang c++ -target $* -O0 -fno-sanitize=all $(FLAGS) $(ZIG) -c $$file -o $@ || exit 1; done

.venv/zig.stamp: .venv/dev.stamp
	$(INSTALL) ziglang
	touch $@

build/arm.so: $(NATIVE)
	mkdir -p build
	aarch64-linux-gnu-g++ -O1 $(STRICT) -o $@

frameworks: .venv/mpi-$(MPI).stamp
	$(INSTALL) -r requirements-frameworks.txt
	$(BIN)/python -m pytest --numprocesses=2 -m frameworks $(ARGS)

.venv/demo.stamp: pyproject.toml constraints.txt $(NATIVE)
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[plot]" $(CUDA)
	touch $@

# The extras' packages are named here, since installing the project again would rebuild the kernels.
# curvlinops declares BackPACK and so torchvision, which the part used here never imports.
.venv/dev.stamp: .venv/demo.stamp requirements-dev.txt
	$(INSTALL) mpi4py pytorch_optimizer -r requirements-dev.txt
	$(INSTALL) --no-deps curvlinops-for-pytorch
	touch $@

.venv/mpi-wheel.stamp: .venv/dev.stamp
	$(INSTALL) mpich
	rm -f .venv/mpi-*.stamp && touch $@

.venv/mpi-system.stamp: .venv/dev.stamp
	$(BIN)/python -m pip uninstall --quiet --quiet --yes mpich
	rm -f .venv/mpi-*.stamp && touch $@
