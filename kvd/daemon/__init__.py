"""The gRPC services, attachments, configuration, metrics and the process around them."""
