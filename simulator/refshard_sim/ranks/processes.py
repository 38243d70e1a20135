"""The parent's side of the fork server: starting ranks, reading their output and stacks, and stopping them."""

import atexit
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multiprocess.connection import Connection, Pipe
from multiprocess.reduction import send_handle

from refshard.errors import InputError, UnavailableError
from refshard.text import quoted
from refshard_sim.ranks.forkserver import STACK_SIGNAL
from refshard_sim.ranks.sites import Frame
from refshard_sim.views.scratch import Scratch

MAX_RANKS = 64

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    # Asking whether CUDA is there must not start it: a process that has started CUDA cannot be forked.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# With small pages, a large model's rank spends a third of its time on faults in fresh tensors.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
RANK_VARIABLES = frozenset({*_ENVIRONMENT, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
"""The environment variables in which a rank differs from its parent."""
# Variables that may be read as Python starts or as torch loads, which is before a rank is forked.
_READ_EARLY = re.compile(
    r"(?!TORCH_NCCL|TORCHELASTIC|PYTORCH_(CUDA_)?ALLOC|PYTHONUNBUFFERED)(PYTHON|(PY)?TORCH|LD_|ATEN_|ONEDNN_)"
)
# Packages that are safe to import before a fork. Once a rank has needed one of their modules, later ranks inherit it.
_FORK_SAFE = frozenset(
    {"refshard", "refshard_sim", "torch", "numpy", "ml_dtypes", "sympy", "pytest", "_pytest", "hypothesis"}
)
# Importing these seeds torch and freezes its backend flags, which no later rank may inherit.
_TORCHS_TESTS = "torch.testing._internal"
_START_SERVER = (
    "import sys; sys.path[:] = sys.argv[4:]; from refshard_sim.ranks.forkserver import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])"
)
_STACK_SECONDS = 5.0
# The main thread's stack ends with the server's first line unless it is too deep to print whole.
_END_OF_DUMP = re.compile(rb'("<string>", line 1 in <module>|  \.\.\.)\n\Z')
# Our own frames, which a user's stack is better without: those that call their code, and those that it passes through.
_CALLERS = tuple(
    f"refshard_sim/{name}.py" for name in ("ranks/worker", "ranks/forkserver", "ranks/script/rank_main", "testing/body")
)
_GO_BETWEENS = tuple(
    f"refshard_sim/{name}.py"
    for name in ("bridge/interception", "bridge/patching", "capture/recorder", "ranks/launchers/spawning")
)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def check_world_size(world_size: object) -> None:
    """Refuse a number of ranks that cannot run."""
    if isinstance(world_size, bool) or not isinstance(world_size, int) or not 1 <= world_size <= MAX_RANKS:
        raise InputError(
            f"Cannot run {quoted(world_size)} ranks: the number of local ranks is a whole number from 1 to "
            f"{MAX_RANKS}. Try 4."
        )


@dataclass
class RankProcess:
    """A running rank. Its main thread is at the far end of `connection`; `side` is for its other threads."""

    pid: int
    connection: Connection
    side: Connection
    output_file: Path
    stack_file: Path

    def take_output(self) -> str:
        """What the rank has printed since the last call. The rank must be idle."""
        if not self.output_file.stat().st_size:
            return ""
        text = self.output_file.read_text(errors="replace")
        os.truncate(self.output_file, 0)
        return text

    def dumped_frames(self) -> list[traceback.FrameSummary]:
        """The main thread's stack, outermost first, as written on a fatal signal or by `dump_stacks`."""
        dump = self.stack_file.read_text(errors="replace").partition("C stack trace")[0]  # Python 3.14 adds that.
        main_thread = dump.rpartition("most recent call first")[2]
        return called_frames((file, int(line), name) for file, line, name in _FRAME.findall(main_thread))

    def dumped_stack(self) -> str:
        """`dumped_frames` as text."""
        return format_stack(self.dumped_frames())


def called_frames(innermost_first: Iterable[Frame]) -> list[traceback.FrameSummary]:
    """The part of a rank's stack that we called, outermost first."""
    frames = [frame for frame in innermost_first if not frame[0].endswith(_GO_BETWEENS)]
    called = itertools.takewhile(lambda frame: not frame[0].endswith(_CALLERS), frames)
    return [traceback.FrameSummary(*frame) for frame in called][::-1]


def format_stack(frames: list[traceback.FrameSummary]) -> str:
    """A stack as text."""
    return "Stack (most recent call last):\n" + "".join(traceback.format_list(frames)) if frames else ""


def signal_all(processes: Sequence[RankProcess], number: int) -> None:
    """Send a signal to each rank that is still there."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def dump_stacks(processes: Sequence[RankProcess]) -> None:
    """Make ranks write their stacks. A signal handler in C does it, so a rank that holds the GIL answers too."""
    for process in processes:
        os.truncate(process.stack_file, 0)
    signal_all(processes, STACK_SIGNAL)
    deadline = time.monotonic() + _STACK_SECONDS
    for process in processes:
        while time.monotonic() < deadline and not _END_OF_DUMP.search(process.stack_file.read_bytes()):
            time.sleep(0.002)


def describe_exit(code: int | None) -> str:
    """How a process ended, from its exit code."""
    if code is None:
        return "the process was lost"
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"the process exited with status {code}"


class ForkServer:
    """A handle on one fork server. All of its ranks hash strings alike."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._owner = os.getpid()
        self._lock = threading.RLock()
        self._serials = itertools.count()
        self._wanted_modules: dict[str, None] = {}
        self._scratch = Scratch()
        self._directory = self._scratch.path
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - lives as long as the server
        self._connection, far_end = Pipe()
        path = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
        arguments = [str(far_end.fileno()), str(self._owner), str(self._directory), *map(os.path.abspath, path)]
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START_SERVER, *arguments],
            env=_HUGE_PAGES | os.environ | {**variables} | _ENVIRONMENT,
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        far_end.close()
        atexit.register(self.close)

    @property
    def running(self) -> bool:
        """Whether the server is alive, and this process's own."""
        return self._owner == os.getpid() and not self._connection.closed and self._process.poll() is None

    def scratch_path(self) -> Path:
        """A fresh path, in a directory that goes when the server does."""
        return self._directory / str(next(self._serials))

    def expect_imports(self, modules: Iterable[str]) -> None:
        """Note modules that ranks import, so that later ranks start with them where there is no GPU."""
        with self._lock:
            safe = (name for name in modules if name.partition(".")[0] in _FORK_SAFE and _TORCHS_TESTS not in name)
            self._wanted_modules.update(dict.fromkeys(safe))

    def preload(self, modules: Iterable[str]) -> None:
        """Import modules now, for all later ranks. One that fails here is left for the rank that needs it."""
        self._request("preload", list(modules))

    def count_gpus(self) -> int:
        """How many GPUs torch finds."""
        return int(self._request("count_gpus"))

    def start_ranks(self, world_size: int, target: str, *arguments: object) -> list[RankProcess]:
        """Fork the ranks of one host, as `start_rank` does."""
        with self._lock:
            # Some of torch's modules start CUDA as they are imported, and a fork could then not use it.
            if self._wanted_modules and not self.count_gpus():
                self.preload(self._wanted_modules)
            self._wanted_modules.clear()
            sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
            places = [sizes | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(world_size)]
            return [self.start_rank(target, arguments, place, self.scratch_path()) for place in places]

    def start_rank(
        self, target: str, arguments: tuple[object, ...], variables: dict[str, str], files: Path
    ) -> RankProcess:
        """Fork a rank that calls `module:function` with its two connections and `arguments`.

        `files` is a `scratch_path`. All files of that name, with any suffix, go when the rank is discarded.
        """
        output_file, stack_file = files.with_suffix(".output"), files.with_suffix(".stack")
        output_file.touch()
        stack_file.touch()
        environment = os.environ | variables | _ENVIRONMENT
        (connection, far_connection), (side, far_side) = Pipe(), Pipe()
        with far_connection, far_side:
            pid = self._request("fork", target, arguments, environment, str(files), handles=(far_connection, far_side))
        return RankProcess(pid, connection, side, output_file, stack_file)

    def kill(self, processes: Sequence[RankProcess]) -> list[int | None]:
        """End ranks, and return their exit codes. Their output and stacks can still be read."""
        if not self.running:
            return [None] * len(processes)
        return list(self._request("stop", [process.pid for process in processes]))

    def discard(self, processes: Sequence[RankProcess]) -> None:
        """End ranks, and free what they held."""
        self.kill(processes)
        for process in processes:
            process.connection.close()
            process.side.close()
            if self.running:
                for file in self._directory.glob(f"{process.output_file.stem}.*"):
                    file.unlink()

    def _request(self, method: str, *arguments: object, handles: Sequence[Connection] = ()) -> Any:
        with self._lock:
            try:
                self._connection.send((method, arguments))
                for handle in handles:
                    send_handle(self._connection, handle.fileno(), self._process.pid)
                return self._connection.recv()
            except (EOFError, OSError) as error:
                self._log.seek(0)
                log = self._log.read()
                self.close()
                raise UnavailableError(f"The process that starts ranks has ended.\n{log}".rstrip()) from error
            except BaseException:  # Interrupted between a request and its answer, so later answers would be askew.
                self.close()
                raise

    def close(self) -> None:
        """End the server and all of its ranks."""
        if self._owner == os.getpid():
            self._connection.close()
            self._process.terminate()
            self._process.wait()
            self._log.close()
            self._scratch.remove()


_servers: dict[frozenset[tuple[str, str]], ForkServer] = {}
_servers_lock = threading.Lock()


def fork_server(number: int = 0, env: Mapping[str, str] | None = None) -> ForkServer:
    """One of this process's fork servers, started on first use. It imports torch in the background.

    Each `number` has a hash seed of its own, the same in every run, unless PYTHONHASHSEED asks for one seed for all.
    Ranks whose `env` has variables that Python or torch read early get a server that has started with them.
    """
    early = {name: value for name, value in (env or {}).items() if _READ_EARLY.match(name)}
    asked = (os.environ | early).get("PYTHONHASHSEED", "")
    early["PYTHONHASHSEED"] = asked if asked.isdecimal() else str(number)
    key = frozenset(early.items())
    with _servers_lock:
        if key not in _servers or not _servers[key].running:
            _servers[key] = ForkServer(early)
        return _servers[key]
