import typer

from .crossval import crossval
from .data import check, convert, split
from .demo import demo
from .evaluate import compare, evaluate
from .import_table import import_table
from .options import ListsCommand
from .plan import plan
from .predict import export, predict
from .review import review

app = typer.Typer(
    help="SCANeXt and 3DTU for nnU-Net. These commands work beside nnU-Net's own.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo)
app.command("import")(import_table)
for command in (check, split, plan, crossval, predict, review, evaluate, compare, export, convert):
    app.command(cls=ListsCommand)(command)


def main() -> None:
    try:
        app()
    except OSError as error:
        raise SystemExit(str(error)) from error
    except ImportError as error:
        if not (error.name or "").startswith("nnunetv2."):
            raise
        from ..core.nnunet import unsupported

        raise unsupported(str(error.name)) from error
