"""Getting a machine ready: download, doctor."""

from pathlib import Path

import click

from semcache_core.tools.cli.common import json_option, show
from semcache_core.tools.installation import doctor, download


@click.command("download")
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="SEMCACHE_MODELS",
    show_envvar=True,
    help="A folder, for models=.",
)
@json_option
def download_command(to: Path | None, as_json: bool) -> None:
    """Fetch the default models, as for an image build."""
    homes = download(to)
    show({"models": homes}, as_json, "\n".join(map(str, homes)))


@click.command("doctor")
@click.option(
    "--store",
    "--url",
    envvar="SEMCACHE_URL",
    show_envvar=True,
    metavar="URL",
    help="A file or a Redis URL.",
)
@click.option("--namespace", help="On Redis, the cache's namespace.")
@json_option
def doctor_command(store: str | None, namespace: str | None, as_json: bool) -> None:
    """Check the models, the store and the kill switch. Exits with 1 on a problem."""
    show(result := doctor(store, namespace=namespace), as_json)
    if not result.ok:
        raise click.exceptions.Exit(1)


COMMANDS = [download_command, doctor_command]
