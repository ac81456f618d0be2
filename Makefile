PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# Between them, these use each dependency. transformers needs newer ones, so none of them may import it.
FLOOR_TESTS := tests/test_released.py \
	tests/data/test_text.py \
	tests/data/test_tables.py \
	tests/core/test_options.py \
	tests/tasks/test_reading.py \
	tests/data/test_tensorflow.py::test_snappy_elements \
	tests/bert/test_pretraining.py::test_tensorboard_and_offline_weights_and_biases \
	'tests/core/test_gradients.py::test_values_and_gradients[Attention-native]' \
	tests/core/test_products.py::test_large_products_where_blas_is_faster \
	tests/core/test_repairs.py::test_old_operators_keep_their_meaning \
	tests/core/test_repairs.py::test_a_matrix_used_both_ways_and_a_learnt_first_state_are_one_weight_each \
	tests/scaling/test_mpi.py::test_a_rank_reads_only_its_replicas_micro_batches
OPEN_MPI_TESTS := -k "reads_only or launcher or SIGKILL or ValueError"

.PHONY: demo test test-slow test-floors test-openmpi lint benchmark

demo: .venv/core
	$(BIN)/stageline demo $(DEMO)

test: .venv/test
	$(PYTEST) -m "not slow"

test-slow: .venv/test
	$(PYTEST) -m slow

# The oldest releases go before those in .venv on the path. A pytest plugin of a newer one would not load.
test-floors: .venv/floors
	PYTHONPATH=$(CURDIR)/$< $(BIN)/pytest -q --disable-plugin-autoload -p timeout $(FLOOR_TESTS)

# Needs Debian's or Ubuntu's openmpi-bin.
test-openmpi: .venv/test
	MPIEXEC=mpiexec.openmpi MPI4PY_LIBMPI=libmpi.so.40 $(PYTEST) tests/scaling/test_mpi.py $(OPEN_MPI_TESTS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/test
	$(BIN)/pip install --quiet --editable '.[benchmark]'
	$(BIN)/python tools/benchmark.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/floors: tools/floors.py .venv/test
	rm -rf $@ $@.new
	$(BIN)/python tools/floors.py > $@.txt
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --requirement $@.txt --target $@.new
	mv $@.new $@
