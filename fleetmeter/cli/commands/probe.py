import sys
lazy import asyncio
lazy from zoneinfo import ZoneInfo

import click
lazy import msgspec
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.options import given_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.progress import progress_bar
lazy from fleetmeter.config import load_settings
lazy from fleetmeter_control.operations.profiles import store_profile
lazy from fleetmeter_core.addresses import is_loopback
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_core.events.capacity import Profile
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.settings.proxy import Upstream, upstreams_at
lazy from fleetmeter_producers.probe import Limits, Probe


@click.command()
@click.argument("url")
@click.option("--model", help="Needed if the server lists several.")
@click.option("--hardware", help="Such as H200.  [default: the upstream's in fleetmeter.toml]")
@click.option("--quantization", help="Such as Q4_K_M.  [default: the upstream's, or as the server says]")
@click.option("--node", help="The node whose price `size` uses.  [default: the upstream's]")
@click.option("--api-key-env", metavar="NAME", help="The environment variable that holds the server's key.")
@click.option("--seconds", type=click.IntRange(1, 3600), default=60, show_default=True, help="The most that it takes.")
@click.option("--concurrency", type=click.IntRange(1, 1024), default=256, show_default=True, help="The most at once.")
@click.option("--prompt-tokens", type=click.IntRange(64, 10**7), default=32_768, show_default=True, help="The longest.")
@format_option
@reason_option
@with_books
def command(
    books: Books,
    url: str,
    model: str | None,
    seconds: int,
    concurrency: int,
    prompt_tokens: int,
    output_format: str,
    **described: str | None,
) -> None:
    """Measure one model server, and store its profile for `size`.

    It fills the server with calls of its own, so run it while nothing else uses that.

    \b
    fleetmeter probe http://127.0.0.1:8080 --hardware H200 --quantization FP8
    """

    upstream = _upstream(load_settings(**given_options()), url, described)
    # A ledger that cannot be written should fail before the wait, not after it.
    books.check_writable(store_profile)
    with progress_bar("Asking the server") as progress:

        def on_step(step: str, done: float) -> None:
            progress(step, done)
            if not sys.stderr.isatty():
                click.echo(f"{done:4.0%} {step}", err=True)

        probe = Probe(upstream, model, Limits(seconds, concurrency, prompt_tokens), on_step)
        profile = asyncio.run(probe.run())
    books.perform(store_profile, profile=profile)
    if probe.out_of_time:
        click.echo(f"It stopped at {seconds} s, with steps left to do. Raise --seconds for a whole profile.", err=True)
    _show(profile, output_format, books.billing.zone)


def _upstream(settings: Settings, url: str, described: dict[str, str | None]) -> Upstream:
    """The configured upstream at that URL, if there is one, with the options on top."""

    def base(address: str) -> str:
        return address.rstrip("/").removesuffix("/v1")

    configured = [upstream for upstream in settings.upstream if base(upstream.url) == base(url)]
    try:
        upstream = (configured or upstreams_at([url]))[0]
        node = upstream.node or (settings.node if configured or is_loopback(upstream.host) else None)
        given = {name: value for name, value in described.items() if value is not None}
        upstream = msgspec.convert(msgspec.to_builtins(upstream) | {"node": node} | given, Upstream)
    except ValueError as error:
        raise FleetmeterError(f"Cannot probe that: {error}.") from None
    if not upstream.is_local:
        raise FleetmeterError(
            f"{url} is remote, where a probe would be billed. If the server is yours, "
            'list it in fleetmeter.toml as an [[upstream]] with locality = "local".'
        )
    return upstream


def _show(profile: Profile, output_format: str, zone: ZoneInfo) -> None:

    levels = [
        msgspec.structs.asdict(level) | {"total_tps": round(level.concurrency * level.decode_tps, 3)}
        for level in profile.levels
    ]
    if output_format != "table":
        about = {name: getattr(profile, name) for name in ("model", "hardware", "quantization", "prefill_stall")}
        retry = msgspec.structs.asdict(profile.retry) if profile.retry else {}
        levels = [about | level | {f"retry_{name}": value for name, value in retry.items()} for level in levels]
    print_rows(pa.Table.from_pylist(levels), output_format, zone)
    if output_format != "table":
        return
    click.echo()
    if len(levels) > 1:
        click.echo(f"While another call's prompt is processed, a reply loses {profile.prefill_stall:.0%} of its speed.")
    if trial := profile.retry:
        click.echo(
            f"A retry after a cancelled prompt of {trial.prompt_tokens:,} tokens processed "
            f"{'an estimated ' * trial.estimated}{trial.reprocessed_tokens:,} again, "
            f"and took {trial.cost_ratio:.0%} of a first attempt's time."
        )
    stack = f"{profile.model} ({profile.quantization or 'quantization not given'})"
    say(f"Stored as the profile of {stack} on {profile.hardware or profile.node or 'unnamed hardware'}.")
    click.echo("Next: fleetmeter size --agents 10 --per-gpu-hour 4.40")
