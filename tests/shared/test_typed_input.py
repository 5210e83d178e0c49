"""Rates, times and targets, as people type them."""

import pytest

from kvstore.units import parse_duration, parse_rate
from kvstore_client import Client
from kvstore_client.routing import targets
from kvstore_server import settings
from kvstore_server.errors import SetupError
from kvstore_server.membership import open_etcd

RATES = {
    10**9: "8gbps 8Gbps 8Gb/s 8Gbit/s 8gbit 8GBIT/S 8Gbitps 8000mbps 1GB/s 1GBps 1GB 1000000000",
    1 << 30: "1GiB/s 1gib/s 1Gi 1GIB/S 8Gibit/s",
    1000: "8000bps 8kbps 1kB/s 1000B/s",
}


@pytest.mark.parametrize("rate", RATES)
def test_rates(rate):
    for text in RATES[rate].split():
        assert parse_rate(text) == settings.load({"link_speed": text}, None).link_speed == rate
    assert parse_rate(" 2.5 GB / s\r\n") == 2_500_000_000


@pytest.mark.parametrize("text", ["25gb/s", "25gb", "25GBPS", "25Gib/s"])
def test_a_rate_that_could_be_bits_or_bytes_is_refused(text):
    with pytest.raises(ValueError, match=r"could be bits or bytes; write 25Gi?bit/s or 25Gi?B/s"):
        parse_rate(text)
    with pytest.raises(SetupError, match=r"--drive-limit: .* could be bits or bytes"):
        settings.load({"drive_limit": text}, None)


@pytest.mark.parametrize("text", ["25G", "25g", "25G/s"])
def test_a_size_is_a_rate_for_a_drive_but_not_for_a_link(text):
    assert parse_rate(text) == settings.load({"drive_limit": text}, None).drive_limit == 25 << 30
    with pytest.raises(ValueError, match="write 25Gbit/s or 25GB/s"):
        parse_rate(text, of_link=True)
    with pytest.raises(SetupError, match="write 25Gbit/s or 25GB/s"):
        settings.load({"link_speed": text}, None)


def test_other_unclear_units_are_refused():
    with pytest.raises(SetupError, match="no unit; write 25000Mbit/s"):
        settings.load({"link_speed": "25000"}, None)
    with pytest.raises(ValueError, match="minutes or months"):
        parse_duration("6M")
    with pytest.raises(TypeError, match="a number of seconds"):
        Client("127.0.0.1:1", timeout="500ms")


@pytest.mark.parametrize(
    "text", ["a:1,b:2,", " a:1 , b:2\r\n", "a:1\nb:2\n", ",a:1,,b:2", "a:1 b:2"]
)
def test_lists_of_addresses(text):
    assert targets.parse(text).addresses == {"a:1", "b:2"}
    node = open_etcd(settings.load({"etcd": text}, None))
    client = targets.parse(f"ETCD://{text}/default/\n")._etcd
    assert node._endpoints == client._endpoints == [("a", 1), ("b", 2)]
    assert node._prefix == client._prefix


def test_a_dns_name_and_a_list_of_drives():
    assert targets.parse(" DNS://name:1,\n").name == "name"
    assert len(settings.load({"drive": "/a:1GiB, /b:1GiB,\n"}, None).drive) == 2
