"""The tenants' metrics. A daemon without tenants has none."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvd.v1 import kvd_pb2 as pb

_FIELDS = {
    "share_bytes": "The bytes of the pool that a tenant can always have.",
    "stored_bytes": "A tenant's bytes in the pool.",
    "disk_bytes": "A tenant's bytes on disk.",
    "workers": "A tenant's attachments.",
    "leases": "A tenant's live leases.",
    "leased_bytes": "Bytes that a tenant's leases hold.",
    "evictions": "A tenant's blocks that made room.",
}


def tenant_metrics(tenants: Sequence[pb.StatusReply.Tenant]) -> Iterator[Metric]:
    for field, text in _FIELDS.items() if tenants else ():
        kind = CounterMetricFamily if field == "evictions" else GaugeMetricFamily
        family = kind(f"kvd_tenant_{field}", text, labels=["tenant"])
        for tenant in tenants:
            family.add_metric([tenant.name], getattr(tenant, field))
        yield family
