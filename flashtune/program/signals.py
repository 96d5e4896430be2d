"""Passes signals on to the program, so that it gets each one once.

The program stays in this process's group, as terminals and pipelines need. So a signal to the whole group, such as
Ctrl-C, has reached it already, and one to this process alone has not. Nothing in a signal tells the two apart. A
*witness* does: a third process in the group, which blocks all signals and is asked whether it has one pending too.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from threading import Thread

# These cannot be caught, stop this process along with its job, or report on this process itself.
_OWN = "KILL STOP TSTP TTIN TTOU CHLD PIPE XFSZ SEGV BUS FPE ILL TRAP SYS".split()
_PASSED_ON = signal.valid_signals() - {getattr(signal, f"SIG{name}") for name in _OWN}

# The wait is for senders that go through a job's processes one by one, as Slurm and systemd do.
# The pipe closes only if this process is killed, and then the program must not live on.
_WITNESS = """
import os, signal, sys, time
while number := os.read(0, 1):
    time.sleep(0.05)
    os.write(1, bytes([number[0] in signal.sigpending() and signal.sigwait(number)]))
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


class Relay(ExitStack):
    """Catches signals from before the program starts until the end of the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        # Python's C handler writes each signal's number here. A handler in Python would be too late: if its signal
        # comes just before the main thread waits for the program, it runs only when that wait ends.
        self._caught, self._wakeup = os.pipe()
        self.callback(os.close, self._caught)
        self.callback(os.close, self._wakeup)
        os.set_blocking(self._wakeup, False)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._wakeup))
        # The program inherits which signals are ignored, as under nohup, so those are caught only once it runs.
        self._ignored = {number for number in _PASSED_ON if signal.getsignal(number) == signal.SIG_IGN}
        self._catch(_PASSED_ON - self._ignored)

    def pass_on_to(self, program: "subprocess.Popen[bytes]", command: list[str]) -> None:
        self._catch(self._ignored)
        # The witness's command line holds the program's, so that `pkill -f` matches both or neither.
        arguments = [sys.executable, "-I", "-S", "-c", _WITNESS, str(program.pid), *command]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The witness inherits this.
        try:
            pipe = subprocess.PIPE
            witness = subprocess.Popen(arguments, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            self.enter_context(witness)
            thread = Thread(target=self._pass_on, args=(program, witness), daemon=True)
            thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.callback(thread.join)
        self.callback(os.write, self._wakeup, bytes(1))
        self.callback(witness.kill)

    def _catch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            before = signal.signal(number, lambda *_: None)
            self.callback(signal.signal, number, before or signal.SIG_DFL)

    def _pass_on(self, program: "subprocess.Popen[bytes]", witness: "subprocess.Popen[bytes]") -> None:
        assert witness.stdin and witness.stdout
        while number := os.read(self._caught, 1)[0]:
            has_arrived = False
            with suppress(OSError):  # The program or the witness has ended.
                witness.stdin.write(bytes([number]))
                has_arrived = any(witness.stdout.read(1)) and os.getpgid(program.pid) == os.getpgrp()
            if not has_arrived:
                program.send_signal(number)
