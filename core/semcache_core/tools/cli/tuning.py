"""Before turning it on: calibrate, replay, explain."""

from pathlib import Path
from typing import Any

import click

from semcache_core.tools.calibration import calibrate
from semcache_core.tools.cli import common
from semcache_core.tools.cli.common import cache_options, costs_from, show
from semcache_core.tools.comparison import compare
from semcache_core.tools.replay import replay


@click.command("calibrate")
@click.argument("file", type=common.FILE)
@click.option(
    "--max-traps",
    type=float,
    default=0.01,
    show_default=True,
    help="The share of traps that may be served.",
)
@click.option(
    "--out",
    "--output",
    "-o",
    type=common.Output(),
    metavar="FILE",
    help="Write the policy, as JSON.",
)
@click.option("--columns", metavar="A,B,SAME", help="The names of your three columns.")
@click.option("--language", help="The language of pairs that name none.")
@click.option(
    "--embedder",
    multiple=True,
    metavar="MODULE:NAME",
    help="Compare this one with the default. May be repeated.",
)
@common.cost_options
@common.report_option
@common.json_option
def calibrate_command(
    file: Path,
    max_traps: float,
    out: Path | None,
    columns: str | None,
    language: str | None,
    embedder: tuple[str, ...],
    report: Path | None,
    as_json: bool,
    **costs: Any,
) -> None:
    """Pick settings from labelled pairs of questions.

    FILE is CSV, TSV or JSON Lines with the columns a, b and same, and optionally intent and
    language. A label is true/false, yes/no, 1/0 or same/related/unrelated.
    """
    _keep(file, out, report)
    result = calibrate(
        file,
        max_traps=max_traps,
        columns=columns.split(",") if columns else None,
        language=language,
        embedders={name: common.imported(name) for name in embedder},
        costs=costs_from(**costs),
    )
    show(result, as_json, report=report)
    if out:
        result.save_policy(out)
    click.echo(
        f"Wrote {out}, for SemanticCache(policy=...)"
        if out
        else "To keep this setting, add --out policy.json",
        err=True,
    )


@click.command("replay")
@click.argument("file", type=common.FILE)
@click.option(
    "--column",
    multiple=True,
    metavar="FIELD=NAME",
    callback=common.assignments,
    help="Name a column, as in question=body. May be repeated.",
)
@click.option("--limit", type=click.IntRange(1), help="Replay only the first so many.")
@click.option(
    "--ttl",
    type=click.FloatRange(0, min_open=True),
    default=3600,
    show_default=True,
    help="Seconds; it applies if the log has times.",
)
@common.policy_options
@common.cost_options
@common.report_option
@common.json_option
def replay_command(
    file: Path,
    column: dict[str, str],
    limit: int | None,
    ttl: float,
    policy: Path | None,
    unscreened: bool,
    embedder: str | None,
    report: Path | None,
    as_json: bool,
    **costs: Any,
) -> None:
    """Run a log of past requests through a scratch cache.

    FILE is CSV, TSV or JSON Lines with a column question (or text), and optionally answer, label
    (or category), intent, time, tenant, user, model and system. Answers or labels reveal wrong
    hits.
    """
    _keep(file, report)
    options = cache_options(policy, unscreened, embedder)
    show(
        replay(file, columns=column, limit=limit, costs=costs_from(**costs), ttl=ttl, **options),
        as_json,
        report=report,
    )


@click.command("explain")
@click.argument("a")
@click.argument("b")
@common.policy_options
@common.json_option
def explain_command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Say whether, and why, an answer to A would be served for B."""
    show(compare(a, b, **cache_options(**options)), as_json)


def _keep(file: Path, *outputs: Path | None) -> None:
    if any(output and output.exists() and output.samefile(file) for output in outputs):
        raise click.UsageError(f"That would overwrite {file}. Name another file to write.")


COMMANDS = [calibrate_command, replay_command, explain_command]
