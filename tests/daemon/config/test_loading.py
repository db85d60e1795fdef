"""Flags, variables and the file."""

import argparse
import codecs
import traceback

import pytest

import kvd
from kvd.daemon.config import loading
from kvd.daemon.config.settings import Settings
from kvd.system import limits
from tests.daemon.helpers import refusal

TEXT = '# Größe\npool_size = "64GiB"\nhost_layout = "NHD"\npeer_allow = [\n  "10.0.0.0/8",\n]\n'


@pytest.fixture
def load(tmp_path):
    def load(*flags, file=None, **environment):
        parser = argparse.ArgumentParser()
        loading.add_flags(parser)
        if file is not None:
            (tmp_path / "kvd.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            environment["KVD_CONFIG"] = str(tmp_path / "kvd.toml")
        return loading.load(parser.parse_args(flags), environment)

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    settings = load(
        "--copy-threads=1",
        file='copy_threads = 3\npool_size = "3MiB"\nlease_limit = 0.3',
        KVD_COPY_THREADS="2",
        KVD_POOL_SIZE="2MiB",
    )
    assert (settings.copy_threads, settings.pool_size, settings.lease_limit) == (1, 2 << 20, 0.3)


def test_a_flag_can_turn_off_what_the_file_turns_on(load):
    file = 'discard_unfit_pool = true\npool_file = "/dev/shm/kvd"'
    settings = load("--discard-unfit-pool=false", "--pool-file=", file=file)
    assert (settings.discard_unfit_pool, settings.pool_file) == (False, "")
    assert load("--discard-unfit-pool").discard_unfit_pool


def test_an_empty_variable_is_no_value(load):
    assert load(file="pool_size = 1048576", KVD_POOL_SIZE="").pool_size == 1 << 20


def test_the_disks_settings_are_read_as_people_type_them(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    settings = load("--disk-path=/a/,~/b", "--disk-size=1.5 TB", "--disk-write-limit=2GiB/day")
    assert settings.disk_path == ("/a", "/home/u/b")
    assert (settings.disk_size, settings.disk_write_limit) == (15 * 10**11, 2 << 30)
    assert settings.disk_max_age is None
    settings = load(file='disk_path = "/a"\ndisk_write_limit = "OFF"\ndisk_max_age = "1.5h"')
    assert (settings.disk_path, settings.disk_max_age) == (("/a",), 5400)
    assert settings.disk_write_limit == "off"
    assert load("--disk-path=", file='disk_path = ["/a", "/b"]').disk_path == ()


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ('disk_path = ["/a", "/a/"]', "names a folder twice"),
        ('disk_path = "/a:/b"', "commas between"),
        ('disk_path = "/a /b"', "commas between"),
        ('disk_path = "[/a, /b]"', "commas between"),
        ("disk_path = false", "in quotes"),
        ("disk_size = 2", "with its unit"),
        ('disk_size = "50%"', "with its unit"),
        ('disk_write_limit = "lots"', "give a size"),
        ("disk_max_age = 0", "above 0"),
        ('disk_max_age = "1 week"', "such as 30s"),
    ],
)
def test_a_bad_setting_of_the_disk_names_its_cure(load, line, cure):
    with pytest.raises(kvd.InvalidRequest, match=f"{line.split()[0]} in .*{cure}"):
        load(file=line)


def test_a_bad_list_in_a_flag_is_shown_as_it_was_typed(load):
    with pytest.raises(kvd.InvalidRequest, match=r"^--disk-path is '/a,/a/': it names"):
        load("--disk-path=/a,/a/")


def test_lists_are_arrays_or_have_commas(load):
    expected = ("10.0.0.0/8", "::1")
    assert load(file='peer_allow = ["10.0.0.0/8", "::1"]').peer_allow == expected
    assert load(KVD_PEER_ALLOW="10.0.0.0/8, ::1").peer_allow == expected
    assert load("--peer-allow=10.0.0.0/8", "--peer-allow=::1").peer_allow == expected


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("host_layout", " nhd ", "NHD"),
        ("discard_unfit_pool", "Yes", True),
        ("lease_limit", "12.5 %", 0.125),
        ("stall_timeout", "30 s", 30),
        ("numa", "0, 2 - 3", "0,2-3"),
        ("metrics_listen", "OFF", "off"),
        ("peer_max_pulls", "\uff11\uff16", 16),  # from a Japanese keyboard
        ("socket", "/run/gr\udcf6\udcdfe", "/run/gr\udcf6\udcdfe"),  # a name in Latin-1
    ],
)
def test_values_as_people_type_them(load, name, text, value):
    assert getattr(load(**{f"KVD_{name.upper()}": text}), name) == value


def test_a_bad_value_is_refused_even_if_another_overrides_it(load):
    with pytest.raises(kvd.InvalidRequest, match=r"copy_threads in .*kvd\.toml is 0"):
        load("--copy-threads=2", file="copy_threads = 0")


def test_a_percentage_is_of_the_memory_in_whole_pages(load):
    size = load("--pool-size=50%").pool_size
    assert size % 4096 == 0
    assert 0 <= limits.memory().total / 2 - size < 65536


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\xa0").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-be", "cp1252", "cr", "no-break spaces"],
)
def test_a_file_saved_on_windows_reads_the_same(load, data):
    assert load(file=data) == Settings(
        pool_size=64 << 30, host_layout="NHD", peer_allow=("10.0.0.0/8",)
    )


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ('pool_sise = "1GiB"', "'pool_sise'; did you mean pool_size"),
        ('metrics-listen = "off"', "did you mean metrics_listen"),
        ('[pool]\nsize = "1GiB"', r"table \[pool\].*pool_size"),
        ("pool_size = 64GiB", 'line 1.*pool_size = "64GiB"'),
        ("pool_size = 64", "pool_size in .* is 64: .*with its unit"),
        ('pool_size = "1,5 GiB"', "give a size"),
        ('pool_size = "-1GiB"', "give a size"),
        ('pool_size = "150%"', "at most 100%"),
        ("pool_size = true", "give a size"),
        ('pool_size = ["1GiB"]', "one value"),
        ("copy_threads = 0", "from 1 to"),
        ("copy_threads = 1.5", "whole number"),
        ("lease_limit = 90", "0.9 or 90%"),
        ("stall_timeout = nan", "seconds"),
        ('stall_timeout = "abc"', "give a number"),
        ('lease_limit = "abc%"', "give a number"),
        ("discard_unfit_pool = True", "in lower case"),
        ("peer_timeout = inf", "finite number"),
        ('host_layout = "DHN"', "'auto', 'HND' or 'NHD'"),
        ('discard_unfit_pool = "maybe"', "true or false"),
        ('metrics_listen = "localhost"', "HOST:PORT"),
        ('metrics_listen = "localhost:70000"', "HOST:PORT"),
        ('numa = "all"', "interleave"),
        ("socket = 5", "in quotes"),
        ('socket = ""', "give a value"),
        ("pool_file = false", "in quotes"),
        ("peer_max_pulls = true", "whole number"),
        ("peer_allow = [[]]", "one value"),
        (TEXT.encode("utf-16-le"), "save it as UTF-8"),
        ('socket = "/run/größe"'.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cure(load, file, words):
    with pytest.raises(kvd.InvalidRequest, match=words):
        load(file=file)


def test_a_bad_value_names_where_it_came_from(load):
    with pytest.raises(kvd.InvalidRequest, match="KVD_POOL_SIZE is 'lots'"):
        load(KVD_POOL_SIZE="lots")
    with pytest.raises(kvd.InvalidRequest, match=r"cannot read /no/kvd\.toml"):
        load("--config=/no/kvd.toml")


def test_an_error_does_not_show_a_password(load):
    file = 'directory = ["redis://:hunter2@localhost"]'
    with pytest.raises(kvd.InvalidRequest) as caught:
        load(file=file)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in repr(load(KVD_DIRECTORY="redis://:hunter2@localhost"))


def test_a_misspelt_variable_is_reported_and_a_foreign_one_is_not(load, caplog):
    load(KVD_POOLSIZE="1GiB", KVD_SERVICE_HOST="10.0.0.1", KVD_PORT="tcp://x", KVD_STAGED="1")
    assert caplog.messages == ["KVD_POOLSIZE is no setting; did you mean KVD_POOL_SIZE?"]


def test_the_daemon_refuses_a_bad_file_in_one_line(tmp_path):
    (tmp_path / "kvd.toml").write_text("copy_thread = 2")
    status, error = refusal(config=tmp_path / "kvd.toml")
    assert status == 78
    assert "did you mean copy_threads" in error
