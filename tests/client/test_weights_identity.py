"""The name of a model's weights, and how much is read to find it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from huggingface_hub import ResolvedRevision
from huggingface_hub._local_folder import write_download_metadata
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore_client.engines import file_hashes
from kvstore_client.engines.identity import weights

SIZE = file_hashes.SMALL_BYTES + 4096
LARGE = bytes(SIZE)
INDEX = "model.safetensors.index.json"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
CONFIG = {"model_type": "toy", "auto_map": {"AutoModel": "modeling.Toy"}}
MODEL = {
    "config.json": CONFIG,
    INDEX: {"weight_map": dict(enumerate(SHARDS))},
    **dict.fromkeys(SHARDS, "tensors"),
    "modeling.py": "from .layers import (\n    Norm,\n)\nfrom . import rope",
    "layers.py": "from .modeling import Toy",
    "rope.py": "",
    "hf_quant_config.json": "{}",
    "quantize_config.json": "{}",
    "preprocessor_config.json": "{}",
    "mtp.safetensors": "",
    "mask_embedding.pt": "",
    "encoder/model.safetensors": "",
    "encoder/config.json": {"model_type": "whisper"},
}
CLUTTER = {
    **dict.fromkeys(["README.md", "LICENSE", "eval_results.json", "convert.py", "logo.png"], "x"),
    **dict.fromkeys(["tokenizer.json", "generation_config.json", ".gitattributes"], "x"),
    **dict.fromkeys(["pytorch_model.bin", "model.onnx", "q4.gguf", "optimizer.pt"], "x"),
    **dict.fromkeys(["original/consolidated.00.pth", "original/params.json", "onnx/a.bin"], "x"),
    "checkpoint-500/model.safetensors": "x",
    "best/model.safetensors": "x",
    "best/config.json": CONFIG,
    "lora/adapter_model.safetensors": "x",
    "lora/adapter_config.json": "{}",
}
ONE_FILE = {"config.json": {}, "model.safetensors": LARGE}
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as another user")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(write(tmp_path / "tmp", {})))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def as_bytes(content):
    if isinstance(content, dict):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def download(cache, files, commit="a", repo="org/toy"):
    """Lays the files out as the hub's client does."""
    repo = write(cache / f"models--{repo.replace('/', '--')}", {"refs/main": commit * 40})
    for name, content in files.items():
        blob = repo / "blobs" / hashlib.sha256(as_bytes(content)).hexdigest()
        if not blob.exists():
            write(blob.parent, {blob.name: content})
        link = repo / "snapshots" / (commit * 40) / name
        write(link.parent, {})
        link.symlink_to(os.path.relpath(blob, link.parent))
    return repo / "snapshots" / (commit * 40)


def name_of(model, load_format="auto", **options):
    return weights(str(model), load_format=load_format, **options)


def start(model):
    """The name that a new process finds, and how many times it reads the large file."""
    file_hashes._sha256.cache_clear()
    before = psutil.Process().io_counters().read_chars
    return name_of(model), (psutil.Process().io_counters().read_chars - before) // SIZE


def fine_tune(file):
    """Changes one byte in place, and hides that from all but the ctime."""
    time.sleep(0.02)
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(12_345)
        stream.write(b"\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_hub_and_a_cluttered_folder_give_one_name(tmp_path):
    name = name_of(write(tmp_path / "full", MODEL | CLUTTER))
    resaved = {"config.json": CONFIG | {"transformers_version": "9"}}
    for commit, files in ("a", MODEL), ("b", MODEL | resaved | {"README.md": "new"}):
        assert name_of(download(tmp_path / "hub", files, commit)) == name_of("org/toy") == name
    (tmp_path / "full/loop").symlink_to(tmp_path / "full")
    (tmp_path / "full/broken").symlink_to("nowhere")
    assert name_of(tmp_path / "full") == name


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.sampled_from([name for name in CLUTTER if name[:4] not in ("best", "lora")])))
def test_no_mix_of_clutter_changes_the_name(tmp_path, names):
    folder = write(Path(tempfile.mkdtemp()), MODEL)
    before = name_of(folder)
    assert name_of(write(folder, {name: CLUTTER[name] for name in names})) == before


@pytest.mark.parametrize("file", MODEL)
@pytest.mark.parametrize("load_format", ["auto", None])
def test_each_file_that_is_loaded_counts(tmp_path, file, load_format):
    before = name_of(write(tmp_path / "model", MODEL), load_format)
    old = MODEL[file]
    new = old | {"new": 1} if isinstance(old, dict) else old + " "
    assert name_of(write(tmp_path / "model", {file: new}), load_format) != before


FORMATS = "consolidated.safetensors", "model.safetensors", "pytorch_model.bin", "model.pt", "a.gguf"


@pytest.mark.parametrize(
    ("load_format", "loaded"),
    [
        ("auto", FORMATS[:1]),
        ("mistral", FORMATS[:1]),
        ("hf", FORMATS[1:2]),
        ("npcache", FORMATS[2:3]),
        ("pt", FORMATS[3:4]),
        ("a plug-in's", FORMATS),
        (None, FORMATS),
    ],
)
def test_only_the_format_that_is_loaded_counts(tmp_path, load_format, loaded):
    files = dict.fromkeys(FORMATS, "old") | {INDEX: {"weight_map": {"a": "model.safetensors"}}}
    for file in FORMATS:
        before = name_of(write(tmp_path / "model", files), load_format)
        after = name_of(write(tmp_path / "model", {file: "newer"}), load_format)
        assert (after != before) == (file in loaded)


def test_files_that_the_config_or_the_engine_rules_out_do_not_count(tmp_path):
    files = {"config.json": CONFIG | {"quantization_config": {}}, "model.safetensors": ""}
    unread = {"modeling.py": "", "quantize_config.json": "{}"}
    folders = write(tmp_path / "some", files), write(tmp_path / "all", files | unread)
    assert len({name_of(folder, remote_code=False) for folder in folders}) == 1


def test_code_from_another_repository_counts(tmp_path):
    config = {"auto_map": {"AutoModel": "org/code--modeling.Toy"}}
    folder, names = write(tmp_path / "model", {"config.json": config, "model.bin": ""}), set()
    for commit in "ab":
        download(tmp_path / "hub", {"config.json": {}, "modeling.py": commit}, commit, "org/code")
        names.add(name_of(folder))
    assert len(names) == 2


def test_an_adapter_is_its_config_and_its_tensors(tmp_path):
    files = {"adapter_config.json": {"r": 8}, "adapter_model.safetensors": "a"}
    name = weights(str(write(tmp_path / "plain", files)))
    assert weights(str(write(tmp_path / "bin", files | {"adapter_model.bin": ""}))) == name
    for file in *files, "added_tokens.json":
        assert weights(str(write(tmp_path / file, files | {file: "other"}))) != name


@pytest.mark.parametrize("loaded", ["adapter_model.bin", "adapter_model.pt"])
@pytest.mark.parametrize("beside", ["new_embeddings.safetensors", "non_lora_trainables.bin"])
def test_no_file_beside_an_adapter_hides_its_tensors(tmp_path, loaded, beside):
    files = {"adapter_config.json": {"r": 8}, beside: ""}
    assert len({weights(str(write(tmp_path / n, files | {loaded: n}))) for n in "ab"}) == 2


def test_a_gguf_file_counts_for_a_model_that_prefers_it(tmp_path):
    files = {"config.json": {"architectures": ["FlintForCausalLM"]}, "model.safetensors": ""}
    assert len({name_of(write(tmp_path / n, files | {"nvfp4.gguf": n})) for n in "ab"}) == 2


def test_every_sub_folder_counts_for_a_model_with_no_weights_at_its_top(tmp_path):
    files = {"config.json": CONFIG, "vision/config.json": CONFIG, "text/model.safetensors": ""}
    folders = (write(tmp_path / n, files | {"vision/model.safetensors": n}) for n in "ab")
    assert len(set(map(name_of, folders))) == 2


@pytest.mark.parametrize("entry", ["text_model_id", "audio_model_id", "mm_vision_tower"])
@pytest.mark.parametrize("local", [False, True])
def test_a_model_that_the_config_names_as_a_part_counts(tmp_path, entry, local):
    config = {entry: str(tmp_path / "part") if local else "org/part"}
    folder = write(tmp_path / "model", {"config.json": config, "model.safetensors": ""})
    names = {name_of(folder)}
    for commit in "ab":
        part = {"config.json": {}, "model.safetensors": commit}
        write(tmp_path / "part", part)
        download(tmp_path / "hub", part, commit, "org/part")
        names.add(name_of(folder))
    assert len(names) == 3


def test_a_config_may_name_a_part_by_a_path_within_the_model(tmp_path):
    files = {"config.json": {"mm_vision_tower": "./vit/clip"}, "model.safetensors": ""}
    assert name_of(write(tmp_path / "model", files))


def test_the_commit_that_the_engine_resolved_counts_though_the_branch_has_moved(tmp_path):
    loaded, _ = (
        download(tmp_path / "hub", {"config.json": {}, "model.safetensors": commit}, commit)
        for commit in "ab"
    )
    revision = ResolvedRevision(resolved=loaded.name)
    assert name_of("org/toy", revision=revision) == name_of(loaded) != name_of("org/toy")


def test_a_gguf_file_is_named_by_all_its_parts_and_by_no_other_model(tmp_path):
    def name(stem, second, other):
        parts = {f"{stem}-00001-of-00002.gguf": "first", f"{stem}-00002-of-00002.gguf": second}
        folder = write(Path(tempfile.mkdtemp()), parts | {"q8.gguf": other})
        return name_of(folder / next(iter(parts)))

    assert name("q4", "a", "a") == name("renamed", "a", "b") != name("q4", "b", "a")


@pytest.mark.parametrize("absent", [SHARDS, SHARDS[:1]])
def test_a_snapshot_that_lacks_weights_is_named_by_its_commit(tmp_path, absent):
    files = {name: MODEL[name] for name in ("config.json", INDEX, *SHARDS) if name not in absent}
    download(tmp_path / "hub", files)
    assert name_of("org/toy") == "a" * 40
    with pytest.raises(ValueError, match="neither a local path nor in the Hugging Face cache"):
        name_of("org/other")


def test_weights_in_a_download_folder_are_joined_with_their_config(tmp_path):
    download(tmp_path / "hub", {"config.json": CONFIG})
    download(tmp_path / "other", {name: MODEL[name] for name in MODEL if name != "config.json"})
    name = name_of(write(tmp_path / "model", MODEL))
    assert name_of("org/toy", cache_dir=str(tmp_path / "other")) == name


def test_the_hubs_cache_is_not_read_until_a_blob_is_edited(tmp_path):
    name = name_of(write(tmp_path / "model", ONE_FILE))
    snapshot = download(tmp_path / "hub", ONE_FILE)
    assert start("org/toy") == (name, 0)
    fine_tune(snapshot / "model.safetensors")
    download(tmp_path / "hub", ONE_FILE, commit="b")  # which links to the edited blob
    tuned, reads = start("org/toy")
    assert (tuned != name, reads) == (True, 1)
    assert start("org/toy") == (tuned, 0)
    assert sorted(os.listdir(snapshot)) == sorted(ONE_FILE)


def test_a_download_to_a_folder_is_not_read_until_it_is_edited(tmp_path):
    name = name_of(write(tmp_path / "model", ONE_FILE))
    folder = write(tmp_path / "download", ONE_FILE)
    write_download_metadata(
        folder, "model.safetensors", "a" * 40, hashlib.sha256(LARGE).hexdigest()
    )
    assert start(folder) == (name, 0)
    fine_tune(folder / "model.safetensors")
    assert name not in (start(folder)[0], start(shutil.copytree(folder, tmp_path / "copy"))[0])


@pytest.mark.parametrize("joined_by", ["a link to the weights", "a copy of all but the weights"])
def test_a_downloads_hash_is_not_taken_for_an_older_file(tmp_path, joined_by):
    tuned = write(tmp_path / "tuned", {"config.json": {}, "model.safetensors": LARGE + b"tuned"})
    name = name_of(shutil.copytree(tuned, tmp_path / "reference"))
    if joined_by != "a link to the weights":
        time.sleep(file_hashes._NOTED_WITHIN_S)
    folder = write(tmp_path / "download", ONE_FILE)
    write_download_metadata(
        folder, "model.safetensors", "a" * 40, hashlib.sha256(LARGE).hexdigest()
    )
    (folder / "model.safetensors").unlink()
    if joined_by == "a link to the weights":
        (folder / "model.safetensors").symlink_to(tuned / "model.safetensors")
    else:
        folder = shutil.copytree(folder, tuned, dirs_exist_ok=True)
    assert name_of(folder) == name


def test_a_files_name_stays_text_in_the_log(tmp_path, caplog):
    caplog.set_level("INFO")
    name_of(write(tmp_path / "two\nlines\x1b", ONE_FILE))
    assert [message.isprintable() for message in caplog.messages] == [True]


def test_a_folder_is_read_once_for_all_hosts_and_again_when_it_changes(tmp_path, monkeypatch):
    folder = write(tmp_path / "model", ONE_FILE)
    name, reads = start(folder)
    assert reads == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another host"))
    assert start(folder.rename(folder := tmp_path / "another mount")) == (name, 0)
    fine_tune(folder / "model.safetensors")
    assert start(folder)[0] != name


def test_ranks_that_start_at_once_read_a_file_once_between_them(tmp_path):
    folder = write(tmp_path / "model", ONE_FILE)
    rank = """if True:
        import logging, sys
        from kvstore_client.engines.identity import weights
        logging.basicConfig(level="INFO", stream=sys.stdout)
        print(flush=True)
        print(weights(input()))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", rank], **pipes) for _ in range(4)]
    for each in ranks:
        each.stdout.readline()
    with ThreadPoolExecutor(4) as pool:
        said = list(pool.map(lambda each: each.communicate(f"{folder}\n")[0], ranks))
    assert "".join(said).count("to identify it") == 1
    assert {text.split()[-1] for text in said} == {name_of(folder)}


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"0" * 64 + b" " + b"0" * 64, "misplaced"])
def test_a_damaged_record_is_replaced(tmp_path, damage):
    def record(folder):
        return next(folder.glob(".kvstore-hashes-*/" + "?" * 64))

    name, _ = start(folder := write(tmp_path / "model", ONE_FILE))
    if damage == "misplaced":
        start(other := write(tmp_path / "other", {"model.safetensors": LARGE + b"more"}))
        damage = record(other).read_bytes()
    record(folder).write_bytes(damage)
    assert [start(folder), start(folder)] == [(name, 1), (name, 0)]


@pytest.mark.parametrize("blocked", [1, 2, 3])
def test_a_record_goes_to_the_first_folder_that_takes_it(tmp_path, blocked, caplog):
    folder = write(tmp_path / "model", ONE_FILE)
    (tmp_path / "tmp").rmdir()
    places = folder / f".kvstore-hashes-{os.geteuid()}", tmp_path / "home", tmp_path / "tmp"
    for place in places[:blocked]:
        place.touch()  # a mode would not stop root
    name, _ = start(folder)
    assert start(folder) == (name, blocked == 3)
    assert ("no folder can keep the hash" in caplog.text) == (blocked == 3)


@pytest.mark.parametrize(
    "expose",
    [
        lambda records: records.chmod(0o777),
        pytest.param(lambda records: os.chown(records, NOBODY, NOBODY), marks=as_root),
    ],
)
def test_records_that_another_user_could_write_are_not_used(tmp_path, expose):
    name, _ = start(folder := write(tmp_path / "model", ONE_FILE))
    expose(next(folder.glob(".kvstore-hashes-*")))
    assert [start(folder), start(folder)] == [(name, 1), (name, 0)]


@as_root
def test_a_user_who_cannot_write_to_the_folder_uses_its_owners_record(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), ONE_FILE).chmod(0o755)
        name, _ = start(folder)
        file_hashes._sha256.cache_clear()
        read = file_hashes._read
        sizes = []
        monkeypatch.setattr(file_hashes, "_read", lambda f, v: sizes.append(v.size) or read(f, v))
        os.seteuid(NOBODY)
        try:
            assert name_of(folder) == name
        finally:
            os.seteuid(0)
        assert SIZE not in sizes


def test_a_file_that_changes_while_it_is_read_gets_no_name(tmp_path, monkeypatch):
    folder, file_digest = write(tmp_path / "model", {"model.bin": LARGE}), hashlib.file_digest

    def digest_beside_a_writer(*arguments):
        fine_tune(folder / "model.bin")
        return file_digest(*arguments)

    monkeypatch.setattr(hashlib, "file_digest", digest_beside_a_writer)
    with pytest.raises(OSError, match="changed while it was being read"):
        name_of(folder)
