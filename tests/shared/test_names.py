import pytest

from kvstore import Namespace
from kvstore.names import SEEN, Names, tag, tag_of
from kvstore.units import parse_duration


def test_keys_name_their_model_but_never_their_salt():
    keys = Namespace("org/模型", "uint8", 1, salt="a customer").keys([1])
    assert (keys.model, keys[:0].model) == ("org/模型", "")
    assert "a customer" not in set(SEEN)


@pytest.mark.parametrize("model", ["x" * 257, "#0badf00d", "#other"])
def test_a_name_that_cannot_be_a_label_goes_by_its_tag(model):
    keys = Namespace(model, "uint8", 1).keys([1])
    assert keys.model == f"#{tag(model):08x}" and tag_of(keys.model) == keys.lineage["model"][0]


def test_only_the_latest_names_are_kept():
    names = Names()
    tags = [names.learn(f"pod-{n}") for n in range(5000)]
    assert len(list(names)) == 4096
    assert (names.label(tags[0]), names.label(tags[-1])) == (f"#{tags[0]:08x}", "pod-4999")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), (2.5, 2.5), ("45m", 2700), (" 1H 30min\r\n", 5400), ("7 days", 604_800)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1h", "1,5h", "1h30", "5ms", "1mo", "nan", "99999d"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_duration(text)
