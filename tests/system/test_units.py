"""Sizes as people type them."""

import pytest

from kvd.system.units import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64GiB", 64 * 2**30),
        ("64 gb", 64 * 10**9),
        ("64Gi", 64 * 2**30),
        ("64g", 64 * 2**30),
        (" 1.5\u00a0TiB ", 3 * 2**39),
        (".5mib", 2**19),
        ("1_048_576", 2**20),
        ("4096 bytes", 4096),
        ("50%", 500),
        ("12.5 %", 125),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, 1000) == size
