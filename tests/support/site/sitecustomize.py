"""Python runs this at the start of each program that has this folder in its PYTHONPATH."""

import ctypes
import os
import socket
import sys

import wrapt


@wrapt.when_imported("torch.distributed")
def serve_stores_on_loopback(dist):
    """A TCPStore listens on every interface, whatever address it is given, unless it gets a bound socket."""
    construct = dist.TCPStore.__init__
    served = set()

    def on_loopback(store, *args, **kwargs):
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args)) | kwargs
        # Stores of one process share the server of a port.
        if given.get("is_master") and given.get("master_listen_fd") is None and given["port"] not in served:
            listener = socket.create_server(("127.0.0.1", given["port"]))
            port = listener.getsockname()[1]
            served.add(port)
            if "port" in kwargs:
                kwargs["port"] = port
            else:
                args = (args[0], port, *args[2:])
            kwargs["master_listen_fd"] = listener.detach()
            kwargs["use_libuv"] = sys.modules["torch"].__version__ >= "2.13"  # earlier, it could not take a socket
        construct(store, *args, **kwargs)

    dist.TCPStore.__init__ = on_loopback


# The stand-in must be registered before torch first looks for a device.
if library := os.environ.get("STANDIN_LIBRARY"):
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)

    from tests.support.standin.frontend import install

    install()
    # pytest must be the first to import the tests' packages, to rewrite their assertions.
    for name in [name for name in sys.modules if name.split(".")[0] == "tests"]:
        del sys.modules[name]
