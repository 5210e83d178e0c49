"""What every page must get right, whether or not its examples can run."""

import re
import shlex

import pytest
from typer.main import get_command

from kvstore_cli.main import build_app
from kvstore_server import main
from kvstore_server.settings import Settings
from tests.docs.pages import PAGES, blocks, prose

each_page = pytest.mark.parametrize("page", PAGES)

# At the start of a line, after a path, or after another command's `--`, `&&` or variables.
_CALL = re.compile(r"(?:^|bin/|-- |&& |^(?:\w+=\S+ )+)(kvstore(?:-server)?(?: [^&|>\n]*|$))", re.M)


@pytest.fixture(scope="module")
def commands():
    group = get_command(build_app())
    named = {f"kvstore {name}": command for name, command in group.commands.items()}
    return {"kvstore": group, "kvstore-server": get_command(main.app), **named}


def split_call(line):
    words = shlex.split(line, comments=True)
    length = 2 if re.match("kvstore [a-z]", line) else 1
    return " ".join(words[:length]), words[length:]


@each_page
def test_command_lines_parse(page, commands):
    for block in blocks(page):
        calls = _CALL.findall(block.code)
        assert block.language or not calls, "a block of commands is marked sh"
        for name, arguments in map(split_call, calls if block.language == "sh" else []):
            commands[name].make_context(name, arguments)


@each_page
def test_commands_and_flags_in_the_text_exist(page, commands):
    for line in re.findall(r"`(kvstore(?:-server)? [^`&|]*)", prose(PAGES[page])):
        name, arguments = split_call(line)
        known = {"--help", *(flag for option in commands[name].params for flag in option.opts)}
        if "listening on" not in line:
            assert {word for word in arguments if word.startswith("--")} <= known, line


@each_page
def test_python_blocks_compile(page):
    for block in blocks(page):
        if block.language == "python":
            compile(block.code, page, "exec")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    here = PAGES[page]
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(here)):
        there = here.parent / file if file else here
        assert there.exists(), file
        assert not anchor or anchor in anchors(there), f"{file}#{anchor}"


def test_every_setting_is_documented():
    text = "".join(path.read_text() for path in PAGES.values())
    assert [
        name
        for name in Settings.model_fields
        if f"--{name.replace('_', '-')}" not in text and f"KVSTORE_{name.upper()}" not in text
    ] == []
