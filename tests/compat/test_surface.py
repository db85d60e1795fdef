"""All that was public in the release is still there. The lists come from the release itself."""

import pytest

from tests.compat import surface

# Each with one fact of the release, to show that the reader sees what it is meant to.
READERS = {
    surface.python_names: "Client.lease takes ttl=30.0 by keyword",
    surface.commands_and_flags: "kvd serve --pool-size",
    surface.variables: "KVD_STAGED",
    surface.protocols: "kvd.v1.Offer.Shape",
    surface.declared_metrics: "gauge kvd_directory_up",
    surface.vllm_connector: "KvdConnector is kvd.connectors.vllm.connector.KvdConnector",
}


@pytest.mark.parametrize("read", READERS)
def test_nothing_is_gone_or_changed(in_release, read):
    before = in_release(read)
    assert READERS[read] in before
    assert sorted(before - read()) == []


def test_every_setting_takes_what_it_took_in_every_way(in_release):
    names = in_release(surface.setting_names)
    before = in_release(surface.settings, "kvd.daemon.config", names)
    assert {name for name, _, _ in before} == set(names) - {"config"}
    assert before - surface.settings("kvd.daemon.config.loading", names) == set()


def test_a_fresh_daemon_shows_every_series_that_it_showed(old, new):
    before = {fact for fact in old.first_scrape if not fact.startswith("kvd_build_info ")}
    assert "kvd_pulls_waiting [('on', 'turn')]" in before
    assert sorted(before - new.first_scrape) == []
