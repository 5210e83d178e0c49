import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore_server.errors import SetupError
from kvstore_server.security import tenants
from kvstore_server.settings import Settings

GIB = 1 << 30
CLEAN = 'admin_token = "root"\n\n[tenants.a]\ntoken = "Secret"\nram = "64GiB"\n'


@pytest.fixture
def read(tmp_path):
    return lambda text: tenants.parse(tmp_path / "tenants.toml", text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("64GiB", "64 g").replace('"Secret"', '" Secret "'),
        CLEAN.replace("admin_token", "Admin-Token").replace("[tenants", "[Tenants"),
        CLEAN.replace('token = "Secret"', 'TOKEN = ["Secret"]'),
    ],
)
def test_a_file_as_people_type_it_reads_the_same(read, text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'tenants' in --tenants"),
        ("[tenants.a]", "'tenants.a.token' in"),
        ('[tenants]\na = "hunter2"', "must be a table"),
        ('[tenants.a]\ntoken = ""', "1 to 512 printable"),
        ('[tenants.a]\ntoken = "hunter2\\u00e9"', "1 to 512 printable"),
        ("[tenants.a]\ntoken = 22222", "valid string"),
        ("[tenants.a]\ntoken = hunter2", "not TOML"),
        ('[tenants.a]\ntokn = "hunter2"', "none of token, ram"),
        ('[tenants.a]\ntoken = "hunter2"\nram = "lots"', "'lots' is not a size"),
        ('[tenants.a]\ntoken = "hunter2"\nbandwidth = 5', "bandwidth"),
        ('[tenants."../b"]\ntoken = "hunter2"', "'../b' is not up to 64 letters"),
        ('[tenants.a]\ntoken = "hunter2"\n[tenants.b]\ntoken = "hunter2"', "the same token"),
        ('admin_token = "hunter2"\n[tenants.b]\ntoken = "hunter2"', "the same token"),
    ],
)
def test_a_mistake_is_named_and_no_token_is_shown(read, text, cause):
    with pytest.raises(SetupError) as error:
        read(text)
    assert cause in str(error.value)
    assert not any(secret in str(error.value) for secret in ("hunter2", "22222"))


@pytest.mark.parametrize(
    ("quota", "cause"),
    [("ram = '2GiB'", "add up to 2.0 GiB"), ("ram = '1GiB'", "tenant b would get 0 B of RAM")],
)
def test_quotas_must_fit(read, quota, cause):
    with pytest.raises(SetupError, match=cause):
        tenants.divide(
            Settings(), read(f"tenants.b.token = 'b'\n[tenants.a]\ntoken = 'a'\n{quota}")
        )


@given(st.lists(st.tuples(*[st.none() | st.integers(GIB, 4 * GIB)] * 2), min_size=1, max_size=8))
def test_the_shares_never_add_up_to_more_than_the_node(quotas):
    limits = {"drive_limit": "200MB/s", "drive_write_budget": "1TB", "max_blocks": 1_000_000}
    node = Settings(ram="64GiB", drive=["/a:100GB", "/b:7GB"], **limits)
    entries = {
        f"t{n}": {"token": str(n), "ram": ram, "flash": flash}
        for n, (ram, flash) in enumerate(quotas)
    }
    shares = tenants.divide(node, tenants.TenantsFile(tenants=entries)).values()
    for limit in "ram", *limits:
        assert sum(getattr(share.settings, limit) for share in shares) <= getattr(node, limit)
    for number, drive in enumerate(node.drive):
        assert sum(share.settings.drive[number].size for share in shares) <= drive.size
    assert len({share.settings.drive[0].folder for share in shares}) == len(quotas)
