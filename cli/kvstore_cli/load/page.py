"""The report as one HTML page, which fetches nothing and runs no script."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvstore_cli.load import text
from kvstore_cli.load.plots import plots
from kvstore_cli.output import Report


def render_page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        report=report,
        verdict=text.verdict(report),
        tables=text.step_tables(report),
        plots=[(plot.title, b64encode(plot.svg).decode()) for plot in plots(report)],
    )
