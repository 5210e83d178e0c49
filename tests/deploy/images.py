"""Carries out a Dockerfile's instructions, with a folder for each stage."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.containers import BASE_PATH, owned, sandbox

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


@dataclass
class Image:
    root: Path
    environment: dict = field(default_factory=lambda: {"PATH": BASE_PATH})
    user: int = 0
    entrypoint: list = field(default_factory=list)

    def run(self, script):
        """As root, and with this machine's network and pip settings."""
        owned(self.root / "tmp", mode=0o1777)
        words = sandbox(self.root, [("/etc", "/etc", True)], writable=True)
        environment = os.environ | {"TMPDIR": "/tmp"} | self.environment
        subprocess.run([*words, "sh", "-c", script], env=environment, check=True)


def instructions(dockerfile):
    lines = dockerfile.read_text().replace("\\\n", "").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def context(folder):
    """What .dockerignore lets through. It must leave out everything, and then name exceptions."""
    rules = [rule for rule in (ROOT / ".dockerignore").read_text().splitlines() if rule[0] != "#"]
    assert rules[0] == "*"
    unwanted = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=unwanted)
        else:
            shutil.copy(ROOT / name, owned(folder))
    return Image(folder)


def build(dockerfile, folder, images):
    """`images` has those that it may name. Any other base is this machine."""
    for number, (verb, text) in enumerate(instructions(dockerfile)):
        match verb, text.split():
            case "FROM", [base, *alias]:
                image = images.get(base) or Image(owned(folder / f"stage{number}"))
                images |= dict.fromkeys(alias[1:], image)
            case "COPY", [*flags, source, target]:
                origin = images[flags[0].removeprefix("--from=") if flags else "context"]
                target = image.root / target.lstrip("/")
                shutil.copytree(origin.root / source.lstrip("/"), target, symlinks=True)
            case "RUN", _:
                image.run(text)
            case "ENV", [pair]:
                name, value = pair.split("=")
                image.environment[name] = value.replace("$PATH", image.environment["PATH"])
            case "USER", [user]:
                image.user = int(user.split(":")[0])
            case "ENTRYPOINT", _:
                image.entrypoint = json.loads(text)
            case _:
                assert verb in ("ARG", "EXPOSE"), f"{verb} {text} is not carried out"
    return image
