"""Call a build for another processor, in an emulator that borrows this process's memory.

The guest, ``guest.c``, asks for each page as it first touches it, and after a call sends back the
pages that it has changed.
"""

import ctypes
import struct
import subprocess

PAGE = 4096


class Library:
    """Stands in for ``ctypes.CDLL``."""

    def __init__(self, command):
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, arguments)

    def _send(self, data):
        self._guest.stdin.write(data)
        self._guest.stdin.flush()

    def _call(self, name, arguments):
        real = next((a.value for a in arguments if isinstance(a, ctypes.c_double)), 0.0)
        alone = (ctypes.c_int64 * 2)(0, 1)  # The guest has no OpenMP runtime.
        words = [
            _word(a)
            for a in (ctypes.byref(alone), *arguments[1:])
            if not isinstance(a, ctypes.c_double)
        ]
        self._send(struct.pack("32sd8q", name.encode(), real, *words, *[0] * (8 - len(words))))
        while True:
            kind, value = struct.unpack("2q", self._guest.stdout.read(16))
            if kind == ord("?"):
                self._send(ctypes.string_at(value, PAGE))
            elif kind == ord("!"):
                # Only changed bytes, since this process has gone on to use the rest of the page.
                before, after = (memoryview(self._guest.stdout.read(PAGE)).cast("I") for _ in "ab")
                page = (ctypes.c_uint32 * (PAGE // 4)).from_address(value)
                for place in [i for i in range(PAGE // 4) if before[i] != after[i]]:
                    page[place] = after[place]
            else:
                return value


def _word(argument):
    if isinstance(argument, int):
        return int(argument)
    if isinstance(argument, ctypes.c_int64):
        return argument.value
    return ctypes.cast(argument, ctypes.c_void_p).value or 0
