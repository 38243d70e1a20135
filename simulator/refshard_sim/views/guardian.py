"""A parent that stays outside a view while its child runs in it, and that looks like that child to its own parent."""

import contextlib
import faulthandler
import os
import resource
import select
import signal
from collections.abc import Collection
from typing import NoReturn

from refshard_sim.views.linux import libc

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_DIE_WITH_PARENT, _ADOPT_ORPHANS = 1, 36


class Guardian:
    """Making one forks. `child` is 0 in the child, which should carry on and leave this object alone.

    The parent passes on the signals in `forwarded`. It ignores the other `ENDING_SIGNALS`, which are sent to the whole
    process group, and so have reached the child already.
    """

    def __init__(self, forwarded: Collection[int]) -> None:
        handled = {*ENDING_SIGNALS, *forwarded, signal.SIGCHLD}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        self.child = os.fork()
        self.status: int | None = None
        if self.child:
            self._listen(handled, forwarded)
        else:
            libc("prctl", _DIE_WITH_PARENT, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask - handled if self.child else mask)

    def _listen(self, handled: Collection[int], forwarded: Collection[int]) -> None:
        faulthandler.disable()
        libc("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
        self._signals, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._forwarded = forwarded
        signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
        for number in handled:
            signal.signal(number, lambda *_: None)

    def wait(self, descriptor: int | None = None) -> bool:
        """Wait until the descriptor can be read, or else until the child has ended, and then return False."""
        poller = select.poll()
        for watched in (self._signals, self._signals if descriptor is None else descriptor):
            poller.register(watched, select.POLLIN)
        while self.status is None:
            events = dict(poller.poll())
            if self._signals in events:
                self._take_signals()
            elif descriptor is not None and events[descriptor] & select.POLLIN:
                return True
            elif descriptor is not None:
                poller.unregister(descriptor)
        return False

    def _take_signals(self) -> None:
        for number in os.read(self._signals, 1024):
            if number in self._forwarded:
                os.kill(self.child, number)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.child:
                    self.status = os.waitstatus_to_exitcode(ended[1])

    def end_like_child(self) -> NoReturn:
        """Exit as the child did. If it still runs, kill it and exit with the status for no verdict."""
        if self.status is None:
            os.kill(self.child, signal.SIGKILL)
            os._exit(2)
        if self.status < 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
                signal.signal(-self.status, signal.SIG_DFL)
            os.kill(os.getpid(), -self.status)
        os._exit(self.status)
