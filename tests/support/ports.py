"""Ports for servers that are told their port, and bind it only after seconds of imports."""

import random
import socket
from contextlib import suppress

# Meanwhile the system gives ports from 32768 up to whoever asks for any, as the ranks of other tests do.
_PORTS = range(10_000, 32_768)
_given = set()


def free_port():
    while True:
        port = random.SystemRandom().choice(_PORTS)
        if port not in _given:
            _given.add(port)
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
