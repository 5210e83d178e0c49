import numpy as np
import pytest

from kvstore_server import membership, settings
from kvstore_server.erasure.visibility import Tombstones
from kvstore_server.errors import SetupError
from kvstore_server.membership import ID_FILE, identify


def test_any_drive_carries_the_id_to_a_new_address(tmp_path):
    a, b, c = folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    first = identify(None, [a, b], "one:1")
    (a / ID_FILE).write_bytes(b"\xff\0")
    assert identify(None, [c, b, a], "two:2") == identify(None, [c], "three:3") == first
    assert identify("chosen", [a], "one:1") == identify(None, [a], "one:1") == "chosen"
    assert identify(None, folders, "one:1") == first  # a drive from elsewhere is outvoted


def test_without_drives_the_address_is_the_id():
    assert identify(None, [], "one:1") == identify(None, [], "one:1") != identify(None, [], "one:2")


@pytest.mark.parametrize(
    ("advertise", "address"),
    [(None, "a:7"), ("data", "data:7"), ("data:9", "data:9"), ("[::1]", "[::1]:7")],
)
def test_the_advertised_address(advertise, address):
    loaded = settings.load({"listen": "a:0", "advertise": advertise}, None)
    assert membership.public_address(loaded, 7) == address


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"etcd": "nowhere"}, "is not HOST:PORT"),
        ({"cluster": "a/b"}, "a cluster's name"),
        ({"etcd_user": "me"}, "both a user and a password"),
        ({"etcd_ca": "/absent.pem"}, "'/absent.pem': No such file"),
        ({"etcd_key": "key.pem"}, "needs its certificate"),
        ({"node_id": "two words"}, "bad --node-id"),
        ({"advertise": "http://x"}, "bad --advertise"),
    ],
)
def test_a_bad_setting_is_named(flags, cause):
    with pytest.raises(SetupError, match=cause):
        membership.open_etcd(settings.load({"etcd": "127.0.0.1:1"} | flags, None))


def test_tombstones_cover_every_delete_since_a_time_and_little_else():
    deleted, others = np.random.default_rng(0).integers(1 << 63, size=(2, 50_000, 2), dtype="u8")
    tombstones = Tombstones()
    for part in np.split(deleted, 5):
        tombstones.add(part, 100)
    assert tombstones.cover(deleted, 99).all()
    assert tombstones.cover(others, 99).mean() < 0.02
    assert not tombstones.cover(deleted, 101).any()
    tombstones.add(others, 102)
    assert tombstones.cover(deleted, 99).all() and tombstones.cover(deleted, 101).mean() < 0.02
