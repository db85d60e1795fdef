"""vLLM's KV connector for kvd. docs/vllm.md is its manual."""


def register() -> None:
    """vLLM calls this in each of its processes, through the `vllm.general_plugins` entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KvdConnector" not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            "KvdConnector", f"{__name__}.connector", "KvdConnector"
        )
