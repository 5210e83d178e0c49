"""Reaches a node without our client."""

import socket
import subprocess

import grpc

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_client.local import LocalNode


def refusal(*flags, command=LocalNode.command):
    command = [*command, "--listen", "127.0.0.1:0", "--ram", "4MiB", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    return line


def rpc(channel, method, shape="unary_unary"):
    return getattr(channel, shape)(
        method.path, method.request.SerializeToString, method.reply.FromString
    )


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def hello(node, token="", ca=None):
    credentials = ca and grpc.ssl_channel_credentials(ca.read_bytes())
    address = node.address
    with grpc.secure_channel(address, credentials) if ca else grpc.insecure_channel(address) as c:
        request = pb.HelloRequest(protocol=protocol.VERSION)
        return rpc(c, protocol.HELLO)(request, metadata=bearer(token))


def lane_socket(node, lane="tcp", **credentials):
    reply = hello(node, **credentials)
    sock = socket.socket(socket.AF_INET if lane == "tcp" else socket.AF_UNIX)
    sock.settimeout(20)
    sock.connect(
        ("127.0.0.1", reply.tcp_port) if lane == "tcp" else framing.unix_address(reply.shm_socket)
    )
    return sock


def greeting(token="", method=protocol.HELLO):
    return framing.frame(method.code, pb.HelloRequest(protocol=protocol.VERSION, token=token))


def next_frame(sock):
    code, length = framing.parse_header(sock.recv(framing.HEADER.size, socket.MSG_WAITALL))
    kind = pb.Refusal if code == framing.REFUSAL else protocol.METHODS[code].reply
    return kind.FromString(sock.recv(length, socket.MSG_WAITALL) if length else b"")
