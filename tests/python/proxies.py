"""A gRPC proxy on loopback, through which a test sees a client's calls and changes the replies."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from attnd.v1 import attention_service_pb2 as pb

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
]


class Relay(grpc.GenericRpcHandler):
    """Passes calls on to a server, and notes each one's method and replica."""

    def __init__(self, channel, edit_info):
        self.channel, self.edit_info = channel, edit_info
        self.address = ""
        self.calls = []
        self.agents = []  # The method and user agent of each call.
        self.requests = []  # The method, bytes and connection of each unary call.
        self.lose = []  # The next reply of each of these methods is lost.
        self.before_reply = {}  # By method, a function to call.
        self.loss = grpc.StatusCode.UNAVAILABLE

    def service(self, details):
        method = details.method.rpartition("/")[2]
        metadata = dict(details.invocation_metadata)
        self.calls.append((method, metadata.get("attnd-replica")))
        self.agents.append((method, metadata["user-agent"]))

        def pass_on(reply, context):
            self.before_reply.get(method, lambda: None)()
            if method in self.lose:
                self.lose.remove(method)
                context.abort(self.loss, "The relay lost the reply.")
            return reply

        if method == "StreamSteps":
            stream = self.channel.stream_stream(details.method)
            return grpc.stream_stream_rpc_method_handler(
                lambda requests, context: (pass_on(x, context) for x in stream(requests))
            )

        def forward(request, context):
            self.requests.append((method, request, context.peer()))
            reply = pass_on(self.channel.unary_unary(details.method)(request), context)
            if method != "GetServerInfo":
                return reply
            info = pb.GetServerInfoResponse.FromString(reply)
            self.edit_info(info)
            return info.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(forward)

    def sent(self, method):
        return [request for name, request, _ in self.requests if name == method]


@contextlib.contextmanager
def relay(address, edit_info=lambda info: None):
    with grpc.insecure_channel(address, _OPTIONS) as channel:
        handler = Relay(channel, edit_info)
        proxy = grpc.server(ThreadPoolExecutor(32), [handler], options=_OPTIONS)
        handler.address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        try:
            yield handler
        finally:
            proxy.stop(None).wait()
