"""The commands. Heavy imports stay inside their bodies, so that `--help` answers at once."""

import atexit
import gc
import io
import signal
import sys
from typing import Any

import click

from raydebias.errors import InputError, RunError

# Python's own 700 has it walk the objects of torch and Ray again and again as they load: a third of the start-up.
OBJECTS_BETWEEN_COLLECTIONS = 50_000

data_option = click.option("--data", metavar="SOURCE", help="A benchmark's name, or the path of your own data.")
device_option = click.option(
    "--device", default="auto", metavar="auto|cpu|cuda|cuda:N", help="auto is a GPU that works, or else the CPU."
)
ignore_option = click.option(
    "--ignore",
    metavar="surroundings,camera",
    help="Train models that see the subject alone, or that heed no blur, noise, exposure or colour cast. Or both.",
)
describe_option = click.option(
    "--describe", metavar="FILE", help="A table of label,description, for classes whose names say too little."
)
dashboard_option = click.option(
    "--address", metavar="http://…", help="A cluster's dashboard. Folders are then those that its head sees."
)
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

        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # Or it walks them all once more as it ends.
        # A machine that is being taken away sends SIGTERM, and a background job starts with SIGINT ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="surrogateescape")  # A file's name need not be UTF-8.
        try:
            with showing_progress():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, RunError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt:
            if ctx.invoked_subcommand != "logs":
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
@ignore_option
@describe_option
@set_option
@click.option("--address", help="A Ray cluster to join (host:port or auto), or http://… to submit a job.")
@click.option("--time-limit", metavar="90s|10m|2h", help="End then, with the best model so far. Run it again to go on.")
@click.option("--budget", type=float, metavar="DOLLARS", help="End likewise once this command has cost that much.")
@click.option("--track", metavar="mlflow,wandb", help="Also send each run's settings and scores there.")
@click.option("--dry-run", is_flag=True, help="Check the space, print the plan and estimate its time.")
@click.option("--cluster", metavar="FILE.yaml", help="With --dry-run: estimate the cost on this cluster.")
def tune(dry_run: bool, cluster: str | None, **options: Any) -> None:
    """Search a space, then retrain and test each winner. The same command again resumes."""
    from raydebias.api.arguments import as_dollars, as_seconds
    from raydebias.api.tuning import plan_search, tune
    from raydebias.launch.addresses import job_address

    if cluster and not dry_run:
        raise InputError(
            "--cluster prices a --dry-run. To search on a cluster, run this on its head, or give --address."
        )
    if dry_run:
        from raydebias.cli.printing import print_plan

        as_seconds(options.pop("time_limit"))
        as_dollars(options.pop("budget"))
        del options["address"], options["track"]
        print_plan(*plan_search(**options), cluster)
        return
    address = options["address"]
    output = tune(**options)
    if not job_address(address):  # A job's own output has been shown.
        from raydebias.cli.printing import print_outcome

        print_outcome(output)


@main.command()
@click.option("--method", required=True, metavar="NAME", help="One of `raydebias methods`.")
@data_option
@click.option("--workers", type=int, metavar="N", help="Above 1, Ray Train spreads each batch over workers.")
@click.option("--seed", type=int, metavar="N")
@ignore_option
@describe_option
@set_option
@click.option("--out", metavar="DIR", help="Default: a folder named after the settings, under runs.")
def train(method: str, **options: Any) -> None:
    """Train and test one model. Its parameters are set as in --set methods.NAME.KEY=VALUE."""
    from raydebias.api.tuning import train
    from raydebias.cli import printing

    printing.print_outcome(train(method, **options))


@main.command()
@click.argument("out")
def status(out: str) -> None:
    """Show a running or finished search, from its folder or bucket."""
    from raydebias.cli import printing
    from raydebias.store.output import Output

    printing.print_status(Output(out))


@main.command()
@click.argument("place", required=False, metavar="[FOLDER|URI]")
@dashboard_option
def searches(place: str | None, address: str | None) -> None:
    """List the searches in a folder or a bucket. Default: $RAYDEBIAS_OUT, or runs."""
    from raydebias.cli.printing import print_table
    from raydebias.report.searches import searches_table

    if _ran_on_head("searches", place, address):
        return
    rows = searches_table(place)
    if len(rows) > 1:
        print_table(rows)
    else:
        click.echo(f"There are no searches in {place or 'the default folder: $RAYDEBIAS_OUT, or runs'}.")


@main.command()
@click.argument("search")
@dashboard_option
def stop(search: str, address: str | None) -> None:
    """End a search, wherever it runs. The command that began it resumes it.

    SEARCH is as `searches` lists it, or a job's id.
    """
    from raydebias.report import searches

    if not _ran_on_head("stop", search, address):
        click.echo(searches.stop(searches.find_search(search)))


@main.command()
@click.argument("search")
@dashboard_option
def logs(search: str, address: str | None) -> None:
    """Show what a search has said, and follow it while it runs. Ctrl-C leaves it running.

    SEARCH is as `searches` lists it, or a job's id.
    """
    from raydebias.report import searches

    if not _ran_on_head("logs", search, address):
        for text in searches.follow(searches.find_search(search)):
            click.echo(text, nl=False)


def _ran_on_head(command: str, argument: str | None, address: str | None) -> bool:
    from raydebias.launch.addresses import job_address

    dashboard = job_address(address)
    if address and not dashboard:
        raise InputError(f"--address is here a dashboard's, such as http://127.0.0.1:8265, not '{address}'.")
    if dashboard:
        from raydebias.launch.jobs import run_on_head

        run_on_head(dashboard, command, argument, click.echo)
    return bool(dashboard)


@main.command()
@click.argument("file", metavar="CLUSTER.yaml")
def check(file: str) -> None:
    """Name what would stop `ray up`, and the most that the cluster can cost in an hour. Nothing is changed."""
    from raydebias.cli.printing import print_wrapped
    from raydebias.launch.check import check_cluster

    found = check_cluster(file)
    for line in found:
        print_wrapped(line.text, f"{line.kind:12}")
    faults = sum(line.kind == "Fault" for line in found)
    if faults:
        raise InputError(f"{file} is not ready for `ray up`. Faults: {faults}.")


@main.command()
@click.argument("searches", nargs=-1, required=True, metavar="OUT...")
@click.option("--out", metavar="DIR", help="Write the one table of these searches there, and nothing else.")
def report(searches: tuple[str, ...], out: str | None) -> None:
    """Write report.html, and the table as Markdown, LaTeX and CSV, for a running or finished search.

    Several searches give one table.
    """
    from raydebias.cli.printing import print_effects
    from raydebias.report.formats import as_markdown, write_tables
    from raydebias.report.joined import Joined
    from raydebias.report.page import write_report
    from raydebias.report.summary import Summary
    from raydebias.store import layout
    from raydebias.store.folder import Folder
    from raydebias.store.output import Output
    from raydebias.store.written import Written

    if len(searches) > 1 or out:
        joined = Joined(
            [Summary(Output(path)) for path in dict.fromkeys(Folder.at(each).location for each in searches)]
        )
        click.echo(as_markdown(joined))
        if out:
            write_tables(joined, Written(Folder.at(out), " ".join(joined.names)))
            click.echo(f"Tables: {', '.join(layout.TABLES)}, in {Folder.at(out)}")
        return
    output = Output(searches[0])
    write_report(output)
    summary = Summary(output)
    click.echo(as_markdown(summary))
    print_effects(summary)
    click.echo(f"Report: {output.path}/{layout.REPORT}, beside {', '.join(layout.TABLES)}")


@main.command()
@click.option("--data", required=True, metavar="SOURCE", help="The path of your own data, or a benchmark's name.")
@click.option("--compare", metavar="FOLDER", help="Unlabelled images from where the model will be used.")
@describe_option
@set_option
@click.option(
    "--out", metavar="DIR", help="Default: audit-<data> under $RAYDEBIAS_OUT or runs, with a suffix if taken."
)
@device_option
def audit(**options: Any) -> None:
    """Before a search: name the shortcut, find wrong labels, and get a page on which to correct them."""
    from raydebias.api.tuning import run_audit
    from raydebias.cli.printing import print_audit

    print_audit(*run_audit(**options))


@main.command()
@click.argument("model")
@click.option("--data", required=True, metavar="SOURCE", help="The path of labelled images, or a benchmark's name.")
@click.option("--classes", metavar="a,b,c", help="In the order of the model's outputs, where its file names none.")
@click.option("--image-size", type=int, metavar="N", help="The side to feed an ONNX model that takes any.")
@click.option(
    "--scale", metavar="0..1|imagenet|-1..1|0..255|caffe", help="The values that it takes. Default: all are compared."
)
@click.option("--prediction-column", metavar="NAME", help="In a table of predictions, in place of `prediction`.")
@set_option
@click.option("--out", metavar="DIR", help="Default: a folder named after the data, under runs.")
@device_option
def evaluate(**options: Any) -> None:
    """Check any model: its accuracy by group and by cue, its worst mistakes, and what it relies on.

    MODEL is a model's folder, an ONNX file, or a CSV of path,prediction. The test split is scored, if there is one.
    """
    from raydebias.api.models import evaluate
    from raydebias.cli.printing import print_evaluation

    print_evaluation(evaluate(**options))


@main.command()
@click.argument("model")
@click.argument("images", nargs=-1, required=True, metavar="IMAGE|FOLDER|LABEL_FILE...")
@set_option
@click.option("--scores", is_flag=True, help="Also write each class's probability, as score_<class>.")
@click.option("--heat-maps", metavar="DIR", help="Also write a picture of where the model looks in each image.")
@click.option("--out", metavar="FILE.csv", help="Default: standard output.")
@device_option
def predict(model: str, out: str | None, **options: Any) -> None:
    """Write each image's prediction and confidence, and whether it is unlike the training images."""
    from raydebias.api.models import predictions
    from raydebias.cli.out_file import note_written, out_file
    from raydebias.images.table import refuse
    from raydebias.models.saved import load_model
    from raydebias.serving.predict import COLUMNS, SCORE, unfamiliar_share
    from raydebias.store.folder import write_whole
    from raydebias.store.tables import csv_bytes
    from raydebias.wording.statement import describe_flagged, describe_shares

    path = None
    if out and out != "-":
        path = out_file(out, "predict", options["images"])
    loaded = load_model(model)
    rows, unreadable = predictions(loaded, **options)
    columns = [name for name in COLUMNS if name != "heat_map" or options["heat_maps"]]
    columns += [SCORE + name for name in loaded.classes if options["scores"]]
    table = csv_bytes(rows, columns)
    if path:
        write_whole(path, table)
        note_written(path, "predict")
    else:
        click.echo(table, nl=False)
    if note := describe_shares([row["prediction"] for row in rows], loaded.classes, loaded.expected_shares):
        click.echo(note, err=True)
    if rows:
        click.echo(describe_flagged(unfamiliar_share(rows), len(rows)), err=True)
    refuse("These images cannot be read, and have no row:", unreadable)


@main.command()
@click.argument("model")
@click.option("--data", required=True, metavar="IMAGES", help="From where the model will be used.")
@click.option("--shares", metavar="same|a=0.7,b=0.3", help="The classes' true shares of those. Needs no labels.")
@click.option("--recall", metavar="CLASS=0.9", help="The share of one class's images to find. Needs labels.")
@set_option
@click.option("--out", required=True, metavar="DIR", help="A new folder, for the new model.")
@device_option
def calibrate(**options: Any) -> None:
    """Copy a model with other class offsets: to meet known class shares, or a wanted recall."""
    from raydebias.api.models import calibrate
    from raydebias.cli.printing import print_statement
    from raydebias.wording.statement import Statement

    found = calibrate(**options)
    print_statement(Statement(**found["statement"]))
    click.echo(f"\nModel: {found['model']}")


@main.command()
@click.argument("model")
@click.option("--out", required=True, metavar="FILE.onnx")
def export(model: str, out: str) -> None:
    """Write a model as an ONNX file. Weights of over 2 GB go beside it, in FILE.onnx.data."""
    from raydebias.cli.out_file import note_written, out_file
    from raydebias.models.saved import load_model
    from raydebias.serving.export import OPSET, write_onnx

    path = out_file(out, "export")
    loaded = load_model(model)
    written = write_onnx(loaded, path, lambda weights: out_file(str(weights), "export"))
    for file in written:
        note_written(file, "export")
    files = " and ".join(map(str, written))
    shape = ", ".join(map(str, loaded.input_shape))
    click.echo(f"Wrote {files}, with opset {OPSET}. It takes float RGB images in [0, 1] of shape (N, {shape}).")


@main.command()
def methods() -> None:
    """List the methods and their parameters."""
    from raydebias.learners.registry import find_learner, method_names

    for name in method_names():
        learner = find_learner(name)
        about = learner.about
        if learner.reads_bias(learner.Config()):
            about += " Reads bias labels."
        if learner.Config.model_fields:
            about += f" [{', '.join(learner.Config.model_fields)}]"
        click.echo(f"{name:13} {about}")
