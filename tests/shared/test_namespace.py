import dataclasses
import hashlib
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore import Keys, Namespace
from kvstore.checksums import bind, checksum_one, hash_each
from kvstore.keys import fingerprints

LLAMA = Namespace("meta-llama/Llama-3.1-8B", "bfloat16", 4)
FULL = Namespace(
    "m",
    "float16",
    2,
    revision="r",
    layout="NHD",
    tp_size=2,
    tp_rank=1,
    part="pp0",
    lora="l",
    salt="s",
)


def test_the_vectors_in_the_docs():
    keys = LLAMA.keys(range(1, 10))
    assert [key.hex() for key in keys] == [
        "cb5c46282c1a6292f44a0f0f2a107fc6",
        "a4a4bac78e8501b37a3e178dbd10b385",
    ]
    assert LLAMA.keys(range(1, 10), {1: b"image"})[1].hex() == "5e47ea6c45df4cd95f346febdf3fd1e7"
    assert LLAMA.named(["page-0"])[0].hex() == "6297bd9920f6d1e5e79255ad0138acbe"
    assert FULL.keys([7, -1])[0].hex() == "5f92f7bd3e95300f9263f4a6de2593f1"
    assert keys.lineage[1].tolist() == (0xBF2A3BD9835DB2CF, 1, 0xC7BAA4A4, 0xFC24377F, 0x08ED4F08)
    assert checksum_one(keys[0], b"hello") == 0x2A7FD38CDF3F6E32
    assert bind(hash_each([b"hello"]), keys[:1].digests)[0] == 0x2A7FD38CDF3F6E32


@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=9))
def test_keys_follow_the_documented_derivation(tokens):
    def framed(text):
        return struct.pack("<I", len(text)) + text.encode()

    names = [
        "model",
        "dtype",
        "block_tokens",
        "revision",
        "layout",
        "tp_size",
        "tp_rank",
        "part",
        "lora",
        "salt",
    ]
    values = ["m", "float16", "2", "r", "NHD", "2", "1", "pp0", "l", "s"]
    fields = b"".join(framed(n) + framed(v) for n, v in zip(names, values, strict=True))
    key, expected = hashlib.sha256(b"\0" + fields).digest()[:16], []
    for block in zip(tokens[::2], tokens[1::2], strict=False):
        key = hashlib.sha256(b"\1" + key + struct.pack("<2q", *block)).digest()[:16]
        expected.append(key)
    assert list(FULL.keys(tokens)) == expected


def test_every_field_changes_every_key():
    changes = {
        "model": "x", "dtype": "x", "block_tokens": 1, "revision": "x", "layout": "x",
        "tp_size": 4, "tp_rank": 0, "part": "x", "lora": "x", "salt": "x", "codec": "lossless",
    }  # fmt: skip
    assert changes.keys() == {field.name for field in dataclasses.fields(Namespace)}
    spaces = [FULL, *(dataclasses.replace(FULL, **{k: v}) for k, v in changes.items())]
    keys = [key for space in spaces for key in space.keys(range(8)) + space.named(["a"])]
    assert len(set(keys)) == len(keys)


def test_fields_do_not_run_together():
    one, other = Namespace("ab", "d", 1, lora="c"), Namespace("a", "d", 1, lora="bc")
    assert one.keys([1])[0] != other.keys([1])[0]
    assert Namespace("m", "d", 1, lora="x").keys([1]) != Namespace("m", "d", 1, salt="x").keys([1])


def test_another_process_gets_the_same_keys():
    code = "from kvstore import Namespace as N; print(bytes(N('m', 'd', 2).keys(range(9))).hex())"
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert printed.strip() == bytes(Namespace("m", "d", 2).keys(range(9))).hex()


@pytest.mark.parametrize(("tokens", "blocks"), [(0, 0), (255, 0), (256, 1), (300, 1), (512, 2)])
def test_a_partial_block_has_no_key(tokens, blocks):
    assert len(Namespace("m", "d", 256).keys(list(range(tokens)))) == blocks


def test_any_integer_sequence_gives_the_same_keys():
    forms = [list(range(8)), tuple(range(8)), np.arange(8, dtype="u1"), np.arange(8, dtype=">i4")]
    forms.append(np.arange(8).repeat(2)[::2])
    assert all(LLAMA.keys(form) == LLAMA.keys(range(8)) for form in forms)


def test_an_extra_changes_its_block_and_all_after_it():
    plain, cat, dog = (LLAMA.keys(range(12), e) for e in (None, {1: b"cat"}, {1: b"dog"}))
    assert plain[0] == cat[0] == dog[0]
    assert len({*plain[1:], *cat[1:], *dog[1:]}) == 6
    assert LLAMA.keys(range(13), {3: b"in the partial block"}) == plain


def test_a_named_key_depends_on_its_name_alone():
    assert LLAMA.named(["a", "b"])[1] == LLAMA.named([b"b"])[0]


def test_keys_keep_their_lineage_through_indexing():
    keys = LLAMA.keys(range(160))
    picked = keys[10:][np.array([25, 0, 6])]
    assert list(picked) == [keys[35], keys[10], keys[16]]
    assert picked.lineage["depth"].tolist() == [35, 10, 16]
    assert picked.lineage["parent"].tolist() == fingerprints(keys[[34, 9, 15]].digests).tolist()
    assert picked.lineage["route"].tolist() == keys[[32, 1, 1]].lineage["route"].tolist()
    assert Keys.join([keys[:3], keys[[]], keys[3:]]).lineage.tolist() == keys.lineage.tolist()
    assert keys[np.arange(40) >= 38] == keys[-2:]


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: LLAMA.keys([1.5] * 4), TypeError),
        (lambda: LLAMA.keys("text"), ValueError),
        (lambda: LLAMA.keys([[1, 2, 3, 4]]), ValueError),
        (lambda: LLAMA.keys(np.full(4, 2**63, "u8")), TypeError),
        (lambda: LLAMA.keys(range(4), {-1: b"x"}), ValueError),
        (lambda: LLAMA.named("one"), TypeError),
        (lambda: LLAMA.named([5]), TypeError),
        (lambda: Namespace("m", "d", 0), ValueError),
        (lambda: Namespace("", "d", 1), ValueError),
        (lambda: Namespace("m", "d", 1, tp_rank=1), ValueError),
        (lambda: Namespace("m", "d", 1, lora=object()), TypeError),
    ],
)
def test_mistakes_raise(mistake, error):
    with pytest.raises(error):
        mistake()
