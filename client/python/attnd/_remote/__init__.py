"""The executor that takes calls to a server: by gRPC, its local socket, and shared memory."""
