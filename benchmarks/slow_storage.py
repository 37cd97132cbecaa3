"""Slow storage on one machine: a limit on the disk's rate, and a delay before an S3 server."""

import fcntl
import os
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from unittest import mock

from torch.distributed.checkpoint.filesystem import FileSystem

BYTES_A_SECOND = 0.3e9
FLUSH_SECONDS = 0.002
LATENCY_SECONDS = 0.03


class DiskQueue:
    """One queue for all processes. A file holds the time at which the disk will have served it."""

    def __init__(self, path):
        self._descriptor, self._lock = os.open(path, os.O_RDWR | os.O_CREAT), threading.Lock()

    def add(self, seconds):
        """Queue this much work, and return when it will be done."""
        with self._lock:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            (free,) = struct.unpack("d", os.pread(self._descriptor, 8, 0) or bytes(8))
            done = max(free, time.monotonic()) + seconds
            os.pwritev(self._descriptor, [struct.pack("d", done)], 0)
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return done


@contextmanager
def slow_disk(clock_file):
    """The writes are real, and also wait their turn in a simulated disk. All ranks must be on one machine.

    A direct write waits for its bytes. A buffered one returns at once, and the disk starts on it at once, which is
    sooner than Linux would. A sync waits for all that is queued.
    """
    queue, pwrite, fsync, create_stream = DiskQueue(clock_file), os.pwrite, os.fsync, FileSystem.create_stream

    def wait_until(moment):
        time.sleep(max(moment - time.monotonic(), 0))

    def slow_pwrite(descriptor, data, offset):
        done, count = queue.add(len(data) / BYTES_A_SECOND), pwrite(descriptor, data, offset)
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            wait_until(done)
        return count

    def slow_fsync(descriptor):
        done = queue.add(FLUSH_SECONDS)
        fsync(descriptor)
        wait_until(done)

    @contextmanager
    def slow_stream(file_system, path, mode):
        with create_stream(file_system, path, mode) as stream:
            write = stream.write

            def slow_write(data):
                queue.add(memoryview(data).nbytes / BYTES_A_SECOND)
                return write(data)

            stream.write = slow_write
            yield stream

    with (
        mock.patch.multiple(os, pwrite=slow_pwrite, fsync=slow_fsync),
        mock.patch.object(FileSystem, "create_stream", slow_stream),
    ):
        yield


class DelayingProxy(socketserver.ThreadingTCPServer):
    """Passes connections on to a loopback port. Whenever the client speaks after the server, that arrives late."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port, self.endpoint = port, f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        clients_turn = threading.Event()
        clients_turn.set()

        def delay():
            if clients_turn.is_set():
                clients_turn.clear()
                time.sleep(LATENCY_SECONDS)

        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            answers = threading.Thread(target=_pump, args=(server, client, clients_turn.set), daemon=True)
            answers.start()
            _pump(client, server, delay)
            answers.join()


def _pump(source, sink, on_arrival):
    """Through a pipe, so that the bytes take little of the processor that is being measured."""
    out, into = os.pipe()
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
    with suppress(OSError):
        while count := os.splice(source.fileno(), into, 1 << 20):
            on_arrival()
            while count:
                count -= os.splice(out, sink.fileno(), count)
    for end in (source, sink):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)
