"""A DNS server on loopback, in place of a cluster's."""

import contextlib
import socket
import socketserver
import struct
import threading

HEADER_BYTES, TYPE_A, CLASS_IN = 12, 1, 1
FOUND, NO_SUCH_NAME = 0x8180, 0x8183
THE_QUESTIONS_NAME = 0xC000 | HEADER_BYTES


def answer(query, addresses):
    labels, at = [], HEADER_BYTES
    while size := query[at]:
        labels.append(query[at + 1 : at + 1 + size].decode())
        at += 1 + size
    (kind,) = struct.unpack_from("!H", query, at + 1)
    address, record = addresses.get(".".join(labels)), b""
    if address and kind == TYPE_A:
        record = struct.pack("!HHHIH", THE_QUESTIONS_NAME, TYPE_A, CLASS_IN, 5, 4)
        record += socket.inet_aton(address)
    counts = struct.pack("!5H", FOUND if address else NO_SUCH_NAME, 1, bool(record), 0, 0)
    return query[:2] + counts + query[HEADER_BYTES : at + 5] + record


@contextlib.contextmanager
def serve_names(addresses):
    """Yields its HOST:PORT. It follows changes to `addresses`, which has each name's."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, sock = self.request
            sock.sendto(answer(query, addresses), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()
