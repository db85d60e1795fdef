"""Reads a metric from a server on this machine."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def scrape(url: str, name: str, labels: dict[str, str], timeout: float = 60) -> float:
    """The sum of the samples that have these labels."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/metrics", timeout=timeout) as page:
        families = text_string_to_metric_families(page.read().decode())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
