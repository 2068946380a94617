"""One TLS connection's failure leaves the others as they are."""

import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ehrscale.cluster.certificates import make_certificates
from ehrscale.cluster.tls import isolate_tls_failures


@pytest.fixture
def connect(tmp_path):
    """Makes the two ends of a connection on loopback, whose handshake is over."""
    folder = tmp_path / "certificates"
    make_certificates(folder)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "scheduler.pem", folder / "scheduler.key")
    client = ssl.create_default_context(cafile=folder / "ca.pem")

    def both_ends():
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            accepted = pool.submit(lambda: server.wrap_socket(listener.accept()[0], True))
            plain = socket.create_connection(listener.getsockname())
            near = sockets.enter_context(client.wrap_socket(plain, server_hostname="localhost"))
            far = sockets.enter_context(accepted.result())
        far.send(b"x")
        near.recv(1)
        return near, far

    with ExitStack() as sockets:
        yield both_ends


def send_until_it_fails(connection):
    for _ in range(1000):
        connection.send(b"x")
        time.sleep(0.01)


def test_a_broken_pipe_stays_with_its_connection(connect):
    isolate_tls_failures("tls://localhost:8786")
    broken, its_peer = connect()
    healthy, _ = connect()
    healthy.setblocking(False)
    its_peer.close()
    with pytest.raises((ConnectionError, ssl.SSLError)):
        send_until_it_fails(broken)
    with pytest.raises(ssl.SSLWantReadError):
        healthy.recv(1)
