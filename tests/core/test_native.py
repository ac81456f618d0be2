"""The generated code's arithmetic, its threads, and its cache."""

import errno
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import threadpoolctl
from oracles import assert_all_close, assert_close, mlp, mlp_feeds, normal, stock_onnxruntime

import stageline as sl
from stageline.backends.native import blas, expressions
from stageline.compiler import targets

SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-30, 1e30, -1e30, 88.7, 88.8, -87, 0.5, 1.5, 2.5], np.float32)


def evaluate(function, *arrays):
    b = sl.Builder()
    y = function(*(b.input(f"x{i}", array.dtype, array.shape) for i, array in enumerate(arrays)))
    with sl.Session(b.model({"y": y})) as session:
        assert not session.report().fallbacks
        return session.run({f"x{i}": array for i, array in enumerate(arrays)})["y"]


@pytest.mark.parametrize(
    ("op", "exact"),
    [("Exp", np.exp), ("Log", np.log), ("Tanh", np.tanh), ("Erf", scipy.special.erf), ("Sigmoid", scipy.special.expit)],
)
def test_our_own_functions_are_good_to_a_few_units_in_the_last_place(op, exact):
    x = np.concatenate(
        [np.linspace(-12, 12, 200_001), np.geomspace(1e-30, 1e30, 9999), np.linspace(-87, 88, 9999), SPECIAL]
    )
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(evaluate(lambda x: getattr(x.op, op)(x), x), expected, rtol=5e-7, atol=1e-37)


@pytest.mark.parametrize("kind", "fiub")
@pytest.mark.sampled
def test_every_expression_matches_onnx_runtime(kind):
    values = {"f": SPECIAL, "i": np.array([0, 1, -1, 7, -99], np.int32), "u": np.array([0, 1, 200, 255], np.uint8)}
    column = values.get(kind, np.array([True, False]))[:, None]
    b, outputs = sl.Builder(), {}
    x, y = b.input("x", column.dtype, column.shape), b.input("y", column.dtype, column.T.shape)
    for op, (kinds, text) in expressions.EXPRESSIONS.items():
        if kind in kinds and (op, kind) != ("Where", "b"):  # which ONNX Runtime lacks
            arguments = [x == y, x, y] if op == "Where" else [x, y] if "{1}" in text else [x]
            outputs[f"of {op}"] = getattr(b.op, op)(*arguments, **({"to": "bool"} if op == "Cast" else {}))
    model, feeds = b.model(outputs), {"x": column, "y": column.T.copy()}
    expected = stock_onnxruntime(model, feeds)
    with sl.Session(model) as session:
        for name, array in session.run(feeds).items():
            assert array.dtype == expected[name].dtype
            np.testing.assert_allclose(array, expected[name], rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_maximum_does_not_hide_nan(axis):
    x = normal(50, 70)
    x[20, 30] = np.nan
    assert_close(evaluate(lambda x: x.max(axis), x), x.max(axis), 0)


@pytest.mark.parametrize("last", [0, 1])
def test_arg_max_breaks_ties_as_asked(last):
    x = np.array([[1, 3, 3, 0], [2, 2, 2, 2]], np.float32)
    found = evaluate(lambda x: x.op.ArgMax(x, axis=1, keepdims=0, select_last_index=last), x)
    assert found.tolist() == ([2, 3] if last else [1, 0])


@pytest.mark.parametrize(("shape", "axis"), [((20_000_000,), None), ((2, 10_000_000), 1), ((4_000_000, 2), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    assert_close(evaluate(lambda x: x.mean(axis), x), x.mean(axis, np.float64), 2e-5)


@pytest.mark.parametrize("cores", [1, 3, 7])
def test_any_number_of_threads_gives_the_same_result(monkeypatch, cores):
    b = sl.Builder()
    x = b.weight("table", normal(50, 96))[b.input("ids", "int64", [5, 130])]
    x = b.op.LayerNormalization(b.op.Dropout(x, 0.1, True), b.weight("gain", normal(96)))
    x = b.attention(x, x, x, heads=3, dropout=0.1, scale=0.01) @ b.weight("w", normal(96, 1001, scale=0.1))
    model, feeds = (
        b.model({"loss": b.op.LogSoftmax(x).max((0, 2)).mean()}),
        {"ids": np.arange(650).reshape(5, 130) % 47},
    )
    monkeypatch.setattr(targets, "cores", lambda: cores)
    results = []
    for backend in ("native", "onnxruntime"):
        with sl.Session(model, loss="loss", optimizer=sl.optim.SGD(100, max_grad_norm=1), backend=backend) as session:
            results.append(session.run(feeds) | session.weights())
    assert_all_close(*results, 1e-4)


def test_a_run_leaves_the_process_as_it_was():
    before = threadpoolctl.threadpool_info()
    sl.Session(mlp()).run(mlp_feeds(1))
    after = threadpoolctl.threadpool_info()  # in no fixed order, and with any library that the run has loaded
    assert before and [library for library in before if library not in after] == []
    assert np.float32(1e-38) / np.float32(4) > 0  # denormals are not flushed here


@pytest.mark.slow
def test_names_never_reach_the_generated_code(monkeypatch, tmp_path):
    log, script = tmp_path / "sources", tmp_path / "cc"
    script.write_text(f'#!/bin/sh\ntee -a "{log}" | cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("STAGELINE_CACHE", str(tmp_path))
    b = sl.Builder()
    y = b.op.Neg(b.input('*/ secret "\n', "float32", [2]), name="secret; }")
    assert sl.Session(b.model([y])).run({'*/ secret "\n': [1, 2]})["secret; }"].tolist() == [-1, -2]
    assert "KERNEL(loop)" in log.read_text() and "secret" not in log.read_text()


@pytest.mark.slow
def test_kernels_are_cached_shared_between_sizes_and_rebuilt_if_damaged(tmp_path):
    def run(size):
        code = (
            f"import stageline as sl; b = sl.Builder(); x = b.input('x', 'float32', [{size}]);"
            f"print(sl.Session(b.model({{'y': x + x}})).run({{'x': [2] * {size}}})['y'].sum())"
        )
        environment = os.environ | {"STAGELINE_CACHE": str(tmp_path)}
        assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) == 4 * size
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}

    built = run(10)
    assert built and run(999) == built
    for path in built:
        path.write_bytes(path.read_bytes()[:5000])
    assert run(10).keys() == built.keys()


def test_without_a_c_compiler_everything_runs_on_onnx_runtime(monkeypatch):
    expected = sl.Session(mlp()).run(mlp_feeds(1))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match="no working C compiler"):
        session = sl.Session(mlp())
    assert session.report().backend == "onnxruntime"
    assert_all_close(session.run(mlp_feeds(1)), expected)


def test_blas_is_held_to_one_thread_whichever_thread_runs_a_session():
    def counts():
        with blas.single_threaded():
            return {library.get_num_threads() for library in blas._libraries()}

    with ThreadPoolExecutor(1) as other:
        assert other.submit(counts).result() == counts() == other.submit(counts).result() == {1}


DOUBLING = (
    "import stageline as sl; b = sl.Builder(); x = b.input('x', 'float32', [3]); s = sl.Session(b.model([x + x]))"
)


def started(cache):
    code = f"{DOUBLING}; print(s.report().backend, *s.run({{'x': [1, 2, 3]}}).values())"
    environment = os.environ | {"STAGELINE_CACHE": str(cache)}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_processes_may_fill_one_cache_together(tmp_path):
    processes = [started(tmp_path) for _ in range(3)]
    assert {process.communicate()[0] for process in processes} == {"native [2. 4. 6.]\n"}
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".so"}
    assert (tmp_path / "kernels").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_cache_that_others_may_write_in_is_not_used(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    assert started(tmp_path).communicate()[0] == "native [2. 4. 6.]\n" and not list((tmp_path / "kernels").iterdir())


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    def read_only(*arguments, dir=None, real=tempfile.TemporaryDirectory):
        if dir == tmp_path / "kernels":  # permissions would not stop root
            raise OSError(errno.EROFS, "Read-only file system")
        return real(*arguments, dir=dir)

    monkeypatch.setenv("STAGELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryDirectory", read_only)
    assert evaluate(lambda x: x + x, np.float32([1, 2])).tolist() == [2, 4] and not list(tmp_path.rglob("*.so"))


def fill_disk(monkeypatch, folder, cache):
    """Files below the folder can be made, but neither Python nor the compiler can write to them."""

    def write_bytes(path, content, real=Path.write_bytes):
        if path.is_relative_to(folder):
            path.touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, content)

    refusal = f'case "$*" in *"-o {folder}"*) echo "ld: No space left on device" >&2; exit 1;; esac'
    script = cache.with_name("cc")
    script.write_text(f'#!/bin/sh\n{refusal}\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("STAGELINE_CACHE", str(cache))
    monkeypatch.setattr(Path, "write_bytes", write_bytes)


@pytest.mark.slow
def test_a_cache_on_a_full_disk_is_done_without(tmp_path, monkeypatch):
    fill_disk(monkeypatch, tmp_path, tmp_path / "cache")
    assert evaluate(lambda x: x + x, np.float32([1, 2])).tolist() == [2, 4]
    assert not list((tmp_path / "cache" / "kernels").iterdir())


def test_with_no_room_to_compile_in_the_error_says_where_to_find_some(tmp_path, monkeypatch):
    fill_disk(monkeypatch, tmp_path, tmp_path / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(sl.Error, match="No space left on device.*Set TMPDIR"):
        evaluate(lambda x: x + x, np.float32([1, 2]))
