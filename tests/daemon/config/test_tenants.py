"""The file's [tenants.NAME] tables."""

import argparse
import grp
import os

import pytest

import kvd
from kvd.daemon.config import loading
from kvd.daemon.config.tenants import shares_of


@pytest.fixture
def load(tmp_path):
    def load(text):
        parser = argparse.ArgumentParser()
        loading.add_flags(parser)
        (tmp_path / "kvd.toml").write_text(text)
        flags = ["--pool-size=1GiB", "--socket=/run/kvd/kvd.sock"]
        return loading.load(parser.parse_args(flags), {"KVD_CONFIG": str(tmp_path / "kvd.toml")})

    return load


def table(name="red", **fields):
    fields = {"socket": f'"/run/{name}/kvd.sock"', "share": '"25%"'} | fields
    lines = [f"{key} = {value}\n" for key, value in fields.items() if value is not None]
    return f'[tenants."{name}"]\n' + "".join(lines)


@pytest.mark.parametrize(
    ("share", "size"),
    [
        *[(text, 1 << 28) for text in ('"25%"', '" 25 % "', "0.25", '".25"', '"256 MiB"', 1 << 28)],
        ('"0.5GB"', 5 * 10**8),
        ('"100%"', 1 << 30),
        (1, 1 << 30),
        *[(text, 0) for text in (0, '"0%"', '"0GiB"')],
    ],
)
def test_a_share_is_a_size_or_a_part_of_the_pool(load, share, size):
    settings = load(table(share=share))
    assert shares_of(settings.tenants, settings.pool_size) == {"red": size}


def test_shares_may_fill_the_pool(load):
    tables = [table(f"t{n}", share=share) for n, share in enumerate((0.1, 0.2, 0.7))]
    assert len(load("".join(tables)).tenants) == 3


def test_a_group_is_a_name_or_a_number(load):
    own = grp.getgrgid(os.getgid())
    text = table(group=f'"{own.gr_name}"') + table("b", group=9481) + table("c", group='"9482"')
    groups = [tenant.group for tenant in load(text + table("d")).tenants.values()]
    assert groups == [own.gr_gid, 9481, 9482, None]


FAULTS = {
    "0 MiB more than the pool": table(share=0.75) + table("blue", share='"356MiB"'),
    r"\[tenants.red\] and \[tenants.b\] both": table() + table("b", socket='"/run//red/kvd.sock"'),
    "the main socket and": table(socket='"/run/kvd/kvd.sock"'),
    "both need /run/kvd/kvd.sock.side": table(socket='"/run/kvd/kvd.sock.side"'),
    "red and Red differ only in letter case": table() + table("Red"),
    "'' cannot name a tenant": table(""),
    "'a b' cannot name": table("a b"),
    "'../a' cannot name": table("../a"),
    "'r\u0435d' cannot name": table("r\u0435d"),
    "up to 63": table("a" * 64),
    "give at most 64": "".join(table(f"t{n}", share=0) for n in range(65)),
    "has no share": table(share=None),
    "has no socket": table(socket=None),
    "did you mean share": table(share=None, Share=0.5),
    "other settings above the tables": table(log_level='"debug"'),
    "share = 25; give a size": table(share=25),
    "share = '150%'": table(share='"150%"'),
    "share = -0.1": table(share=-0.1),
    "share = True": table(share="true"),
    "path of a file": table(socket='"/run/red/"'),
    "107 bytes": table(socket=f'"/{"a" * 120}"'),
    "no such group": table(group='"kvd-no-such-group"'),
    r"has 'tenant'; write \[tenants.NAME\]": table().replace("tenants", "tenant"),
    "has 'Tenants'": table().replace("tenants", "Tenants"),
    "'socket' is no table": table().replace('."red"', ""),
    "write a table for each": 'tenants = ["red"]',
    "is not TOML": table() + table(),
}


@pytest.mark.parametrize("cause", FAULTS, ids=map(str, range(len(FAULTS))))
def test_a_fault_is_named(load, cause):
    with pytest.raises(kvd.InvalidRequest, match=cause):
        load(FAULTS[cause])
