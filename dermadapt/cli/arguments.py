"""The commands' arguments. An option that is left out takes the Python function's default."""

from argparse import SUPPRESS, ArgumentParser

from dermadapt import __version__

LIGHTNING_COMMANDS = {
    "fit": "train with any strategy, from a config",
    "validate": "score a checkpoint on the held-out source",
    "test": "score a checkpoint on a labelled target",
    "predict": "write a checkpoint's predictions for a target",
}
_DOMAIN = "a table or a folder"


def build_parser() -> ArgumentParser:
    """The parser of every command but those of `LightningCLI`, which it only lists."""
    parser = ArgumentParser(
        prog="dermadapt",
        description="Adapt a dermoscopy classifier to a clinic that has no labels. "
        "Research software, not a medical device.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, job: str) -> ArgumentParser:
        return commands.add_parser(name, help=job, description=job, argument_default=SUPPRESS)

    demo = command("demo", "try the whole job on generated images, offline")
    demo.add_argument("--out", metavar="DIR", help="keep the generated images here")
    demo.add_argument("--seed", type=int, help="default: 0")
    _device(demo)

    _adapt(command("adapt", "make the best model for a new clinic"))

    classify = command("classify", "predict new images, and score them if they have labels")
    classify.add_argument("model", metavar="MODEL", help="a checkpoint")
    classify.add_argument("target", metavar="IMAGES", help=f"{_DOMAIN}, or one image")
    _output(classify, "FILE")
    classify.add_argument("--classes", nargs="+", metavar="CLASS", help="score only these classes")
    classify.add_argument("--positive", metavar="CLASS", help="check that the model detects this")
    add_reading(classify)
    _device(classify)

    export = command("export", "write a model as ONNX")
    export.add_argument("model", metavar="MODEL", help="a checkpoint")
    _output(export, "FILE")

    for name, job in LIGHTNING_COMMANDS.items():
        command(name, job)

    _domains(command("domains", "build the study's domains from public metadata"))
    _shift(command("shift", "measure how far targets are from a source"))
    _benchmark(command("benchmark", "run methods x targets x folds x seeds"))

    cache = command("cache", "show where the cache is and how large, or clear it")
    cache.add_argument("--clear", action="store_true", help="delete everything in it")
    return parser


def _adapt(parser: ArgumentParser) -> None:
    parser.add_argument(
        "domains",
        nargs="*",
        metavar="SOURCE... TARGET",
        help=f"one or more labelled sources and then the target, each {_DOMAIN}",
    )
    _output(parser, "DIR")
    parser.add_argument("--config", metavar="FILE", help="repeat the run of this config.yaml")
    parser.add_argument(
        "--sensitivity", type=float, help="the fraction of melanomas to flag (default: 0.95)"
    )
    parser.add_argument(
        "--prevalence", type=float, help="the fraction of the target that is melanoma, if known"
    )
    _backbone(parser)
    _device(parser)
    add_classes(parser)
    add_reading(parser)


def _domains(parser: ArgumentParser) -> None:
    parser.add_argument(
        "tables",
        nargs="+",
        metavar="TABLE",
        help="HAM10000's table, ISIC 2019's two, a list of ids by domain, or an archive export",
    )
    _output(parser, "DIR")
    parser.add_argument("--clinic", metavar="H|B|M", help="the clinic of an archive export")
    add_reading(parser)


def _shift(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=_DOMAIN)
    parser.add_argument("targets", nargs="+", metavar="TARGET", help=_DOMAIN)
    _output(parser, "DIR")
    _backbone(parser)
    _device(parser)
    add_classes(parser)
    add_reading(parser)


def _benchmark(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="the grid; without it, rebuild the report from results.csv"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="holds runs and the report")
    parser.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="count the runs left and estimate time"
    )
    _device(parser)


def _output(parser: ArgumentParser, kind: str) -> None:
    parser.add_argument("--out", metavar=kind, required=True, help="where the result goes")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing result")


def _device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="auto (default), cpu, cuda, cuda:1 or mps")


def _backbone(parser: ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="NAME", help="use this timm model for features")
    parser.add_argument(
        "--pretrained",
        metavar="FOLDER",
        type=lambda text: {"true": True, "false": False}.get(text.lower(), text),
        help="take weights from FOLDER/NAME.safetensors and not the network",
    )
    parser.add_argument("--image_size", "--image-size", type=int, help="default: 224")


def add_classes(parser: ArgumentParser) -> None:
    """The options that choose classes and the seed."""
    parser.add_argument("--classes", nargs="+", metavar="CLASS", help="keep only these classes")
    parser.add_argument("--positive", metavar="CLASS", help="the class to detect")
    parser.add_argument("--seed", type=int, help="default: 0")


def add_reading(parser: ArgumentParser) -> None:
    """The options that help to read a domain."""
    parser.add_argument(
        "--images", action="append", metavar="DIR", help="where a table's images are; repeatable"
    )
    parser.add_argument(
        "--label_map",
        "--label-map",
        metavar="MAP",
        help="rename and merge labels, as in '{1: melanoma, 0: nevus}'",
    )
    for role in ("image", "label", "lesion", "patient"):
        names = f"--{role}_column", f"--{role}-column"
        parser.add_argument(*names, metavar="NAME", help=f"a table's {role} column")
