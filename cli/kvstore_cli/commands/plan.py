"""`kvstore plan`: what to buy for a model and its users."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from kvstore.protocol import split_address
from kvstore_cli import options, output
from kvstore_cli.errors import CommandError, PlanError
from kvstore_cli.plan import launch, text
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import (
    DRIVE_SIZES,
    GPUS,
    Demand,
    Prices,
    StoreHardware,
    usual_drive_price,
)
from kvstore_cli.plan.model import Model
from kvstore_cli.plan.report import report

_NEW_SHARE = 0.08  # the share of writes in Samsung's white paper
_REPLY_TOKENS = 256


def _count(metavar: str, description: str, most: int = 10**9) -> Any:
    return Option(min=1, max=most, metavar=metavar, help=description)


def _number(metavar: str, description: str, least: float = 0, most: float = 1e9) -> Any:
    def parse(given: str) -> float:
        try:
            if least <= (number := float(given)) <= most:  # which "nan" is not
                return number
        except ValueError:
            pass
        raise BadParameter(f"{given!r} is not a number from {least:g} to {most:,.0f}")

    return _parsed(parse, metavar, description)


def _rate(description: str, *, of_link: bool = False) -> Any:
    return _parsed(lambda given: options.bytes_per_s(given, of_link=of_link), "RATE", description)


def _size(description: str) -> Any:
    return _parsed(options.tier_bytes, "SIZE", description)


def _parsed(parse: Callable[[str], float], metavar: str, description: str) -> Any:
    return Option(parser=parse, metavar=metavar, help=description)


def _addresses(given: list[str]) -> list[tuple[str, int]]:
    """A node also takes the port after its own, for the `tcp` lane."""
    addresses: list[tuple[str, int]] = []
    for address in given:
        try:
            host, port = split_address(address)
        except ValueError as error:
            raise BadParameter(f"--address {error}") from None
        if not 0 < port < 65535:
            raise BadParameter(f"--address {address!r} needs a port from 1 to 65534")
        if any(host == other and abs(port - taken) < 2 for other, taken in addresses):
            raise BadParameter(f"--address {address!r} is taken: a node uses the next port too")
        addresses.append((host, port))
    return addresses


def plan(
    model: Annotated[
        str,
        Option(metavar="NAME_OR_FOLDER", help="A folder, a config.json or a Hugging Face name."),
    ],
    users: Annotated[int, _count("N", "Users who are active at once.")],
    context: Annotated[int, _count("TOKENS", "The length of a conversation.")],
    interval: Annotated[float, _number("SECONDS", "From one turn to the next.", 0.01)] = 20,
    new_tokens: Annotated[
        int | None,
        _count("TOKENS", "What a turn adds, with its reply. Default: 8% of the context."),
    ] = None,
    output_tokens: Annotated[
        int | None, _count("TOKENS", "A reply. Default: 256, or --new-tokens if less.")
    ] = None,
    busy_hours: Annotated[float, _number("HOURS", "A day, at this load.", 0.1, 24)] = 8,
    sticky: Annotated[
        float, _number("SHARE", "Turns that a sticky router sends to their last engine.", 0, 1)
    ] = 0.9,
    kv_bytes_per_token: Annotated[
        int | None, _count("BYTES", "In all layers together. Default: from the config.")
    ] = None,
    kv_dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "fp8", "nvfp4"],
        Option(case_sensitive=False, help="With auto, as vLLM chooses."),
    ] = "auto",
    codec: Annotated[
        Literal["lossless"] | None, Option(case_sensitive=False, help="If the engines compress.")
    ] = None,
    weights: Annotated[int | None, _size("Their size. Default: from the config.")] = None,
    tensor_parallel: Annotated[
        int | None, _count("N", "GPUs for each engine. Default: the fewest that fit.", 1024)
    ] = None,
    gpu: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(GPUS)}.")] = "h100-nvl",
    gpus: Annotated[int | None, _count("N", "Default: as many as offload needs.")] = None,
    gpu_memory: Annotated[int | None, _size("Overrides --gpu.")] = None,
    gpu_bandwidth: Annotated[int | None, _rate("Of its memory. Overrides --gpu.")] = None,
    gpu_tflops: Annotated[
        float | None, _number("X", "Dense, 16-bit. Overrides --gpu.", 0.01)
    ] = None,
    gpu_price: Annotated[float | None, _number("PRICE", "Overrides --gpu.")] = None,
    gpu_watts: Annotated[float | None, _number("WATTS", "Overrides --gpu.")] = None,
    host_price: Annotated[float, _number("PRICE", "A host for 8 GPUs, without them.")] = 20_000,
    host_watts: Annotated[float, _number("WATTS", "That host's power.")] = 600,
    medium: Annotated[
        Literal["ram", "flash"] | None,
        Option(case_sensitive=False, help="Default: flash with --drive-size, or else the cheaper."),
    ] = None,
    near: Annotated[
        bool | None,
        Option("--near/--no-near", help="A near cache on each GPU host. Default: if it pays."),
    ] = None,
    ram_price: Annotated[float, _number("PRICE", "Of a GB.")] = 10,
    most_ram: Annotated[int, _size("For caches, in one node or GPU host.")] = "1TiB",  # type: ignore[assignment]
    drive_bandwidth: Annotated[int, _rate("Of one drive.")] = "14.5GB/s",  # type: ignore[assignment]
    drive_size: Annotated[
        int | None, _size("Of one drive. Default: the best from 1.92TB to 15.36TB.")
    ] = None,
    drive_dwpd: Annotated[float, _number("X", "Its rated full writes a day.", 0.01)] = 1,
    drive_price: Annotated[
        float | None, _number("PRICE", "Of one of --drive-size, or of 15.36TB. Default: by size.")
    ] = None,
    drive_watts: Annotated[float, _number("WATTS", "Of one drive.")] = 25,
    link_speed: Annotated[int, _rate("Of one link.", of_link=True)] = "200Gbit/s",  # type: ignore[assignment]
    node_cores: Annotated[int, _count("N", "The cores of one node.", 4096)] = 32,
    tls: Annotated[bool, Option("--tls/--no-tls", help="Whether blocks travel encrypted.")] = True,
    node_bandwidth: Annotated[
        int | None,
        _rate("What one node moves, from `kvstore bench`. Default: by its shards and cores."),
    ] = None,
    node_price: Annotated[float, _number("PRICE", "A node's cores and links.")] = 5_000,
    node_watts: Annotated[float, _number("WATTS", "Their power.")] = 200,
    headroom: Annotated[float, _number("X", "Bandwidth, over the average.", 1, 100)] = 2,
    replicas: Annotated[int, _count("N", "Copies of each block.", 16)] = 1,
    years: Annotated[float, _number("YEARS", "How long the hardware must last.", 0.1, 100)] = 3,
    kwh_price: Annotated[float, _number("PRICE", "Of electricity.")] = 0.12,
    mount: Annotated[
        str, Option(metavar="PREFIX", help="For the command: drives are PREFIX0, PREFIX1...")
    ] = "/mnt/nvme",
    secrets: Annotated[
        Path, Option(metavar="FOLDER", help="For the command: its tokens and certificates.")
    ] = Path("/etc/kvstore"),
    address: Annotated[
        list[str] | None,
        Option(metavar="HOST:PORT", help="For the commands: a node's. Repeatable. Default: DNS."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Size and price the GPUs, drives, nodes and links for a load.

    The figures are modelled from the assumptions that it prints. Prices are in any one currency;
    the defaults are round sums in dollars.
    """
    new_tokens = new_tokens or max(round(context * _NEW_SHARE), output_tokens or 1)
    output_tokens = output_tokens or min(_REPLY_TOKENS, new_tokens)
    if not output_tokens <= new_tokens <= context:
        raise BadParameter("--output-tokens must fit in --new-tokens, and that in --context")
    if gpu.lower() not in GPUS:
        raise BadParameter(f"--gpu {gpu!r} is none of {', '.join(GPUS)}; see --gpu-memory")
    overrides: dict[str, Any] = {
        "memory_bytes": gpu_memory,
        "bytes_per_s": gpu_bandwidth,
        "flops": gpu_tflops and gpu_tflops * 1e12,
        "price": gpu_price,
        "watts": gpu_watts,
    }
    card = replace(GPUS[gpu.lower()], **{k: v for k, v in overrides.items() if v is not None})
    workload = Demand(users, context, interval, new_tokens, output_tokens, busy_hours, sticky)
    sizes = [drive_size] if drive_size else DRIVE_SIZES
    drives = {size: usual_drive_price(size) for size in sizes}
    if drive_price is not None:
        drives = {sizes[-1]: drive_price}
    parts = StoreHardware(
        medium=medium or ("flash" if drive_size else None),
        near=near,
        drive_bytes_per_s=drive_bandwidth,
        drive_bytes=sizes[-1],
        drive_writes_per_day=drive_dwpd,
        drive_price=drives[sizes[-1]],
        drive_watts=drive_watts,
        link_bytes_per_s=link_speed,
        node_cores=node_cores,
        most_ram_bytes=most_ram,
        tls=tls,
        node_bytes_per_s=node_bandwidth,
        node_price=node_price,
        node_watts=node_watts,
        headroom=headroom,
        replicas=replicas,
        codec=codec,
    )
    money = Prices(years, kwh_price, host_price, host_watts, ram_price)
    site = launch.Site(mount, secrets, _addresses(address or []))
    try:
        sized = Model.read(model, kv_dtype, kv_bytes_per_token, weights)
        engine = EngineModel.fitted(sized.cache, sized.weights, workload, card, tensor_parallel)
        result = report(sized, engine, gpus, parts, drives, money, site)
    except PlanError as error:
        raise CommandError(str(error)) from None
    output.emit(result, text.render, as_json)
    if not as_json:  # not through Rich, which would wrap the lines
        for line in text.script(result):
            print(output.printable(line))
