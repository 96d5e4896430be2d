"""A traced process's log: lines of JSON in a file that is mapped into memory."""

import ctypes
import os

import torch

_GROWTH = 2**18


class Log:
    """A line costs no system call, and outlives a process that is killed.

    PyTorch's mapping keeps no descriptor, which the program might close and then get for a file of its own.
    """

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, f"{os.getpid()}-{os.urandom(4).hex()}.jsonl")
        self._bytes, self._used = memoryview(b""), 0

    def append(self, line: str) -> None:
        data = f"\n{line}".encode()
        end = self._used + len(data)
        if end > len(self._bytes):
            with open(self._path, "ab") as file:  # real blanks, or a full disk would crash a write to the mapping
                file.write(b" " * (len(data) + _GROWTH))
            self._mapping = torch.UntypedStorage.from_file(self._path, True, os.path.getsize(self._path))
            array = (ctypes.c_char * self._mapping.nbytes()).from_address(self._mapping.data_ptr())
            self._bytes = memoryview(array).cast("B")
        self._bytes[self._used : end] = data
        self._used = end
