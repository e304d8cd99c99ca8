"""A hospital's HTTP proxy, on loopback, which refuses or cuts connections when it is told to."""

import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """Leads only to these ports of 127.0.0.1. `cuts()` is asked before each piece is passed on."""

    daemon_threads = True

    def __init__(self, *ports):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.targets = {f"127.0.0.1:{port}".encode(): port for port in ports}
        self.refusal, self.cuts = None, lambda: False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.BaseRequestHandler):
    def handle(self):
        near, proxy = self.request, self.server
        with suppress(OSError, IndexError), socket.socket() as far:
            port = proxy.targets.get(near.recv(4096).split()[1])
            refusal = proxy.refusal if port else "403 Forbidden"
            if not refusal and far.connect_ex(("127.0.0.1", port)):
                refusal = "503 Service Unavailable"
            near.sendall(f"HTTP/1.1 {refusal or '200 OK'}\r\n\r\n".encode())
            if not refusal:
                threading.Thread(target=self._copy, args=(near, far), daemon=True).start()
                self._copy(far, near)

    def _copy(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (piece := source.recv(65536)) and not self.server.cuts():
                sink.sendall(piece)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
