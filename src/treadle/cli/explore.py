"""`treadle explore`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from treadle.cli.loading import load_to_run
from treadle.cli.outputs import NAME_IT, is_stdout, require_output
from treadle.cli.terminal import print_json, printable, progress_report
from treadle.driver.export.seals import Seal, require_own_text
from treadle.runtime.files import write_file

_DEFAULT_PAGE = Path("report.html")
_SEAL = Seal("the explorer")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="PAGE.html", help=f"default: {_DEFAULT_PAGE}")


def explore(options: Namespace) -> None:
    """Write one HTML page with a model's graph, its profile, and every stage of every kernel."""
    from treadle.explore.report import render_page  # it loads the compiler, which a cached model does without

    path = options.output or _DEFAULT_PAGE
    require_output(path, options)
    if not options.output:
        require_own_text(path, _SEAL.purpose, NAME_IT)
    model, feeds = load_to_run(options, guess_sizes=True)
    require_output(path, options, model._sources)
    with progress_report() as progress:
        page = _SEAL.append_to(render_page(model, feeds, options.model.name, progress), ".html")
    write_file(path, page)
    if is_stdout(path):
        return
    if options.json:
        print_json({"file": str(path), "bytes": len(page), "kernels": len(model.kernels)})
    else:
        print(printable(f"Wrote {path} ({len(page) / 1e6:.1f} MB, {len(model.kernels)} kernels)."))
