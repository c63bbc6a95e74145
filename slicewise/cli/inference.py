"""Commands that score, explain or export a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from jsonargparse import ArgumentParser

import slicewise
from slicewise.cli.arguments import add_checkpoint, add_out, new_parser
from slicewise.cli.lightning import SlicewiseCLI
from slicewise.cli.printing import print_run, print_table
from slicewise.runs.targets import locked


def _parse(
    command: str, args: list[str], out: str, add_more: Callable[[ArgumentParser], Any] | None = None
) -> tuple[SlicewiseCLI, dict[str, Any]]:
    """Parse a command line, into the arguments that these workflows share."""

    def add_arguments(parser: ArgumentParser) -> None:
        add_checkpoint(parser)
        add_out(parser, out)
        if add_more:
            add_more(parser)

    cli = SlicewiseCLI(command, args, add_arguments, takes_model=False)
    return cli, {
        "checkpoint": cli.config.ckpt_path,
        # Defaults would hide how the checkpoint reads its files.
        "config": cli.sections(defaults=False),
        **{name: cli.config[name] for name in ("out", "overwrite", "trust")},
    }


def _score(command: str, part: Literal["val", "test"], args: list[str]) -> None:
    _, arguments = _parse(command, args, "The folder for metrics, predictions and the report.")
    print_run(slicewise.evaluate(part=part, **arguments), arguments["out"])


def validate(args: list[str]) -> None:
    _score("validate", "val", args)


def test(args: list[str]) -> None:
    _score("test", "test", args)


def explain(args: list[str]) -> None:
    from slicewise.workflows.explain import MAX_SLICES

    def add_arguments(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--max_slices",
            type=int,
            default=MAX_SLICES,
            help="The most slices to draw, first those that decided a patient's verdict.",
        )

    out = "The folder for the heat maps, the ranking and the report."
    cli, arguments = _parse("explain", args, out, add_arguments)
    with locked(Path(arguments["out"]).expanduser()):
        result = slicewise.explain(max_slices=cli.config.max_slices, **arguments)
    for note in result.notes:
        print(note)
    leaders = result.ranking.drop_duplicates("group").head(5)
    print_table(
        ("Feature", "Group size", "Importance"),
        ((row.feature, row.group_size, f"{row.importance:.3f}") for row in leaders.itertuples()),
    )
    print(f"Heat maps by {result.method}: {len(result.maps):,}. Report: {result.report}")


def export(args: list[str]) -> None:
    parser = new_parser("export")
    add_checkpoint(parser)
    add_out(parser, "An .onnx file.")
    given = parser.parse_args(args)
    result = slicewise.export(
        given.ckpt_path, out=given.out, overwrite=given.overwrite, trust=given.trust
    )
    print_table(
        ("Tensor", "Type", "Shape"),
        (
            (name, tensor["dtype"], " × ".join(map(str, tensor["shape"])))
            for name, tensor in (result["inputs"] | result["output"]).items()
        ),
    )
    print(f"Classes, in order: {', '.join(result['classes'])}")
    print(f"ONNX Runtime agrees with torch to {result['difference']:.0e}: {given.out}")
