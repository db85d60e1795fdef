"""vLLM's KV connector for kvd. docs/vllm.md is its manual."""

from kvd.connectors.common.logs import send_logs_to

# Under vLLM's logger, so that the connector's lines appear with the engine's own.
send_logs_to("vllm.kvd")


def register() -> None:
    """Makes KvdConnector known. Each process of vLLM calls this, by its plug-in entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KvdConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KvdConnector", f"{__name__}.connector", "KvdConnector"
        )
