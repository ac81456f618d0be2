import functools
import itertools
import os
import signal
import sys
import zlib
from importlib import import_module
from pathlib import Path

import pytest

import stageline as sl
from stageline.runtime import calibration

SHARED = Path(__file__).parents[2] / "shared" / "data"
HAS_GPU = Path("/dev/nvidiactl").exists()
os.environ.setdefault("TRITON_INTERPRET", "0" if HAS_GPU else "1")  # Triton reads it as it is imported


def pytest_addoption(parser):
    parser.addoption("--backend", help="for every session that names none. Tests of the native one's own traits fail")
    parser.addoption("--cuda", action="store_true", help="give the target 'cuda' to sessions on the torch backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The sample is by a hash of each case's name, so that it does not follow one of the parameters."""
    sampled = [item for item in items if item.get_closest_marker("sampled")]
    for _, cases in itertools.groupby(sampled, lambda item: item.function):
        for number, item in enumerate(sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))):
            if number % 4:
                item.add_marker(pytest.mark.slow)


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time at which they were compressed, and all processes must give a test the same name."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True, scope="session")
def default_backend(request):
    if name := request.config.getoption("--backend"):
        sl.Session.__init__.__kwdefaults__["backend"] = name


@pytest.fixture(autouse=True, scope="session")
def exact_elementary_functions():
    """MKL picks a function's kernel at its first call. If two threads make that call, one may get an inexact kernel."""
    if torch := sys.modules.get("torch"):
        names = "sqrt exp expm1 log log1p log2 log10 sin cos tan tanh asin acos atan erf erfc erfinv"
        for name in names.split():
            for dtype in (torch.float32, torch.float64):
                getattr(torch, name)(torch.full([1], 0.5, dtype=dtype))


@pytest.fixture
def gpu(monkeypatch):
    """A real one if there is one, and otherwise a stand-in."""
    if HAS_GPU:
        yield
    else:
        with import_module("pretend_gpu").pretending(monkeypatch):
            yield


@pytest.fixture(autouse=True)
def torch_backend_on_a_gpu(request, monkeypatch):
    if request.config.getoption("--cuda"):
        request.getfixturevalue("gpu")
        make = sl.Session.__init__

        @functools.wraps(make)
        def on_a_gpu(session, *arguments, **options):
            backend = options.get("backend", make.__kwdefaults__["backend"])
            make(session, *arguments, **({"target": "cuda"} if backend == "torch" else {}) | options)

        monkeypatch.setattr(sl.Session, "__init__", on_a_gpu)


@pytest.fixture
def shared():
    """Finds a file among the real data kept beside the checkout, and skips the test without it."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"{name} is not beside the checkout")
        return SHARED / name

    return find


@pytest.fixture
def hub():
    """Downloads a model's files from Hugging Face, and skips the test if they cannot be had."""

    def download(name, files=("config.json", "model.safetensors", "vocab.txt", "tokenizer*")):
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(name, allow_patterns=list(files)))
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return download


@pytest.fixture(autouse=True)
def typical_cpu(monkeypatch, request):
    """Layouts must not depend on whether this machine has been measured, or on how fast it was."""
    if not request.node.get_closest_marker("calibrates"):
        monkeypatch.setattr(calibration, "_file", lambda: None)


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
