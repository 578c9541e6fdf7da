"""Makes a command of the benchmark that is named, and runs it."""

import inspect
import sys
from importlib import import_module

import typer

from benchmarks import NAMES
from cachekit.cli.app import run_app
from cachekit.cli.bench.report import show
from cachekit.cli.options import Json, grouped
from cachekit.formatting import table

PROGRAM = "python -m benchmarks"


def app_for(name):
    """Only this benchmark is imported, as some need libraries that the others do not."""
    import torch

    benchmark = import_module(f"benchmarks.{name}")
    measure = torch.no_grad()(grouped(benchmark.measure))

    def command(as_json, **options):
        show({"mode": name, **measure(**options)}, benchmark.render, as_json)

    json_option = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Json)
    command.__signature__ = inspect.Signature([*inspect.signature(measure).parameters.values(), json_option])
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=benchmark.__doc__)(command)
    return app


def main(arguments):
    name, *options = arguments or ["--help"]
    if name == "--help":
        print(f"Usage: {PROGRAM} NAME [options]. NAME --help lists the options.\n\n{table(list(NAMES.items()))}")
    elif name in NAMES:
        run_app(app_for(name), f"{PROGRAM} {name}", options)
    else:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(NAMES)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
