"""A TCP proxy on loopback that makes each connection as slow as one to a distant store."""

import contextlib
import fcntl
import os
import select
import socket
import socketserver
import threading
import time
from dataclasses import dataclass

PIECE_BYTES = 1 << 19


@dataclass
class RoundTrip:
    asked: float
    answered: float = float("inf")


class Connection(socketserver.BaseRequestHandler):
    server: "SlowLink"

    def handle(self) -> None:
        self.began = time.monotonic()
        time.sleep(self.server.delay)  # This stands for TCP's handshake, which counts as part of the first request.
        with socket.create_connection(("127.0.0.1", self.server.target)) as store, contextlib.suppress(OSError):
            for end in (store, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pipe = os.pipe()
            try:
                fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, 2 * PIECE_BYTES)
                self.relay(store, *pipe)
            finally:
                for descriptor in pipe:
                    os.close(descriptor)

    def relay(self, store: socket.socket, out_of_pipe: int, into_pipe: int) -> None:
        """The kernel moves the bytes, so that the proxy takes little of the cores."""
        trip, speaker, due = RoundTrip(0), store, 0.0
        while True:
            source = select.select([store, self.request], [], [])[0][0]
            if not (left := os.splice(source.fileno(), into_pipe, PIECE_BYTES)):
                return
            if source is not speaker and source is self.request:
                self.server.round_trips.append(trip := RoundTrip(time.monotonic() if trip.asked else self.began))
                time.sleep(self.server.delay)
            now = time.monotonic()
            # A sleep that overshoots is made up for, but no more than that.
            due = (max(due, now - 0.02) if source is speaker else now) + left / self.server.bytes_per_second
            time.sleep(max(due - now, 0))
            speaker = source
            if source is store:
                trip.answered = min(trip.answered, time.monotonic())
            while left:
                left -= os.splice(out_of_pipe, (self.request if source is store else store).fileno(), left)


class SlowLink(socketserver.ThreadingTCPServer):
    """Delays each connection and each request, and caps each connection's rate."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, target: int, delay: float, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.target, self.delay, self.bytes_per_second = target, delay, bytes_per_second
        self.round_trips: list[RoundTrip] = []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def round_trips_in_a_row(self) -> int:
        """The longest chain of requests, since the last call, of which each began after the one before was answered."""
        count, free = 0, 0.0
        for trip in sorted(self.round_trips, key=lambda trip: trip.answered):
            if trip.asked >= free:
                count, free = count + 1, trip.answered
        self.round_trips.clear()
        return count
