"""Compiling C with the system's compiler, through a cache on disk."""

import atexit
import ctypes
import errno
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from stageline.compiler.targets import cores
from stageline.ir.errors import Error

# The two math flags only say that nothing reads errno or the exception flags. Results stay IEEE's.
FLAGS = ["-O3", "-fPIC", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fopenmp-simd"]
_TUNINGS = [["-march=native", "-mprefer-vector-width=512"], ["-mcpu=native"], []]
_DIGEST_BYTES = 32
_ADVICE = "Set TMPDIR to a folder with room, or use backend='onnxruntime', which compiles nothing."


@functools.cache
def c_file(name: str) -> str:
    return (resources.files(__package__) / "c" / name).read_text()


class Toolchain:
    def __init__(self, command: list[str], macros: bytes) -> None:
        self._command, self._macros = command, macros
        # The predefined macros spell out the compiler's version and the processor's features.
        self.identity = repr(command).encode() + macros + c_file("prelude.h").encode()
        self._folder = cache_folder("kernels")
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._lock = threading.Lock()

    def defines(self, *names: str) -> bool:
        """Whether any of these macros is there before a source begins."""
        return any(f"#define {name} ".encode() in self._macros for name in names)

    def load(self, sources: Iterable[str]) -> None:
        """Makes these sources ready for `library`, compiling those that are not cached side by side."""
        with self._lock:
            if missing := sorted(set(sources) - self._libraries.keys(), key=len, reverse=True):  # the slowest first
                with ThreadPoolExecutor(cores()) as pool:
                    self._libraries.update(zip(missing, pool.map(self._open, missing), strict=True))

    def library(self, source: str) -> ctypes.CDLL:
        if source not in self._libraries:
            self.load([source])
        return self._libraries[source]

    def _open(self, source: str) -> ctypes.CDLL:
        """A kernel is built outside the cache, so that it is at hand even if the cache is full or read-only."""
        cached = self._folder / (hashlib.sha256(self.identity + source.encode()).hexdigest()[:32] + ".so")
        with suppress(OSError):
            if _is_whole(cached):
                return ctypes.CDLL(str(cached))
        try:
            with tempfile.TemporaryDirectory() as folder:
                built = Path(folder) / cached.name
                self._compile(source, built)
                with suppress(OSError):
                    _keep(built, cached)
                    return ctypes.CDLL(str(cached))
                return ctypes.CDLL(str(built))
        except OSError as error:
            raise Error(f"Cannot compile kernels: {error}. {_ADVICE}") from None

    def _compile(self, source: str, path: Path) -> None:
        command = [*self._command, "-shared", "-pthread", "-x", "c", "-", "-o", str(path), "-lm"]
        text = c_file("prelude.h") + source
        # In a process group of its own, the compiler does not die of a Ctrl-C that the caller means to handle.
        result = subprocess.run(command, input=text, capture_output=True, text=True, process_group=0)
        if os.strerror(errno.ENOSPC) in result.stderr:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
        if result.returncode:
            raise Error(f"The C compiler failed. backend='onnxruntime' does without it.\n{result.stderr[-2000:]}")


def _keep(built: Path, cached: Path) -> None:
    """Other processes see all of the library, or nothing."""
    content = built.read_bytes()
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        scratch = Path(folder) / cached.name
        scratch.write_bytes(content + hashlib.sha256(content).digest())
        scratch.replace(cached)


def _is_whole(path: Path) -> bool:
    """Loading a damaged library could crash the process, so each ends with its own digest."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def cache_folder(name: str) -> Path:
    """A folder that only this user can write in. If the cache is not such a one, it lasts as long as the process."""
    try:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("STAGELINE_CACHE") or caches / "stageline").absolute() / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return _temporary_folder()
    private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if private else _temporary_folder()


def _temporary_folder() -> Path:
    try:
        folder = tempfile.mkdtemp(prefix="stageline-")
    except OSError as error:
        raise Error(f"There is no folder to keep compiled kernels in: {error}. {_ADVICE}") from None
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def find_toolchain() -> Toolchain | None:
    """The compiler that CC names, or else the first that works of cc, gcc, clang and that of the extra `compiler`."""
    return _find(os.environ.get("CC"), os.environ.get("PATH"), os.environ.get("STAGELINE_CACHE"))


def _zig() -> list[str]:
    spec = find_spec("ziglang")
    return [shlex.join([str(Path(spec.origin).with_name("zig")), "cc"])] if spec and spec.origin else []


@functools.cache
def _find(chosen: str | None, *_environment: str | None) -> Toolchain | None:
    for compiler in [chosen] if chosen else ["cc", "gcc", "clang", *_zig()]:
        for tuning in _TUNINGS:
            try:
                command = [*shlex.split(compiler), *FLAGS, *tuning]
                probe = [*command, "-E", "-dM", "-x", "c", "-"]
                result = subprocess.run(probe, input=b"#include <pthread.h>", capture_output=True, timeout=60)
            except (OSError, ValueError, subprocess.TimeoutExpired):
                break
            if not result.returncode and result.stdout:
                return Toolchain(command, b"".join(sorted(result.stdout.splitlines())))
    return None
