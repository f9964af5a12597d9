"""The `semcache` command. Each subcommand calls one Python function, and prints its result."""

import click

from semcache_core.tools.cli import installation, operating, tuning
from semcache_core.tools.cli.common import Commands

main = Commands(
    "semcache",
    commands=[*tuning.COMMANDS, *operating.COMMANDS, *installation.COMMANDS],
    help="Find out whether a semantic cache is right and whether it pays, and operate it.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(package_name="safe-semcache")(main)
