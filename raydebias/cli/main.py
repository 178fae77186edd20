"""The commands. Heavy imports stay inside their bodies, so that `--help` answers at once."""

import signal
import sys
from typing import Any

import click

from raydebias.errors import InputError, RunError

data_option = click.option("--data", metavar="SOURCE", help="A benchmark's name, or the path of your own data.")
set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Replace a dotted key of the space. Repeatable.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        from raydebias.cli.display import showing_progress

        # A machine that is being taken away sends SIGTERM, and a background job starts with SIGINT ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        try:
            with showing_progress():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            click.echo("Interrupted. The same command goes on from here.", err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raydebias")
def main() -> None:
    """Find image classifiers that ignore shortcuts, without labels for the shortcut."""


@main.command()
@click.option("--space", required=True, metavar="FILE|NAME", help="A space file, or a shipped space's name.")
@click.option("--out", metavar="DIR|URI", help="Default: <space>-<data> under $RAYDEBIAS_OUT, or under runs.")
@data_option
@click.option("--trials", type=int, metavar="N", help="For each method in each matrix cell.")
@set_option
@click.option("--address", help="A Ray cluster to join, `local` for a private one, or http://… to submit a job.")
@click.option("--dry-run", is_flag=True, help="Check the space and print the plan.")
def tune(space: str, address: str | None, dry_run: bool, **options: Any) -> None:
    """Search a space, then retrain and test each winner. The same command again resumes."""
    from raydebias import api
    from raydebias.cli import printing

    if dry_run:
        printing.print_plan(*api.plan_search(space, **options))
    else:
        printing.print_outcome(api.tune(space, address=address, **options))


@main.command()
@click.option("--method", required=True, metavar="NAME", help="One of `raydebias methods`.")
@data_option
@click.option("--workers", type=int, metavar="N", help="Above 1, Ray Train spreads each batch over workers.")
@click.option("--seed", type=int, metavar="N")
@set_option
@click.option("--out", metavar="DIR", help="Default: a folder named after the settings, under runs.")
def train(method: str, **options: Any) -> None:
    """Train and test one model. Its parameters are set as in --set methods.NAME.KEY=VALUE."""
    from raydebias import api
    from raydebias.cli import printing

    printing.print_outcome(api.train(method, **options))


@main.command()
def methods() -> None:
    """List the methods and their parameters."""
    from raydebias.methods.registry import BUILT_IN, find_method

    for name in BUILT_IN:
        method = find_method(name)
        about = (method.__doc__ or "").partition("\n")[0] + " Reads bias labels." * method.reads_bias(method.Config())
        parameters = ", ".join(method.Config.model_fields)
        click.echo(f"{name:13} {about}" + (f" [{parameters}]" if parameters else ""))
