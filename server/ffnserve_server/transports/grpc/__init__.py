"""The gRPC port. Only --grpc-port imports it, as it needs an extra."""
