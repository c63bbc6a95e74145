"""Commands that work on scans without Lightning."""

from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

import slicewise
from slicewise.cli.arguments import add_checkpoint, add_out, new_parser, take_configs
from slicewise.runs.config import load_config
from slicewise.runs.opening import announce
from slicewise.runs.targets import locked
from slicewise.workflows.features import ROW_COLUMNS
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.data.sources.listing import left_out
from slicewise_core.data.stacks import lesion_sequence
from slicewise_core.devices import choose_device
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import construct


def _parser(command: str, out: str) -> ArgumentParser:
    parser = new_parser(command)
    add_out(parser, out)
    parser.add_class_arguments(SourceOptions, "data")
    parser.add_argument("--device", default="auto", help="Such as cpu or cuda:1.")
    return parser


def _open(given: Namespace, labelled: bool = False) -> tuple[SliceSet, Path, Any]:
    device = choose_device(given.device)
    slices = SourceOptions.from_section(given.data.as_dict()).open(labelled)
    announce(slices, device)
    if len(slices.sequences) > 1 and not labelled:
        number = lesion_sequence(slices)
        shown, present = slices.sequences[number], slices.present()[:, number]
        print(f"Working on {shown}; --data.sequences picks another.")
        if not present.all():
            lacking = list(slices.table["path"][~present].unique())
            print(left_out(lacking, f"whose study has no {shown}"))
        slices = slices.channel(shown).subset(present)
    return slices, Path(given.out).expanduser(), device


def features(args: list[str]) -> None:
    parser = _parser("features", "A .csv or .parquet file.")
    parser.add_argument("--config", help="A recipe; change it as in --model.extractor.size 128.")
    add_checkpoint(parser, required=False)
    config, rest = take_configs(args)
    given = parser.parse_args(rest)
    data = parser.parse_args(rest, defaults=False).as_dict().get("data", {})
    table = slicewise.features(
        load_config([config, {"data": data}]),
        out=given.out,
        checkpoint=given.ckpt_path,
        device=given.device,
        overwrite=given.overwrite,
        trust=given.trust,
    )
    print(f"{table.shape[1] - len(ROW_COLUMNS):,} features of {len(table):,} rows: {given.out}")


def audit(args: list[str]) -> None:
    from slicewise.workflows.audit import audit

    parser = _parser("audit", "The folder for audit.json, report.html and manifest.csv.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the quick models' splits.")
    given = parser.parse_args(args)
    slices, out, device = _open(given, labelled=True)
    with locked(out):
        result = audit(slices, out, device=device, seed=given.seed, overwrite=given.overwrite)
    print(result["verdict"], *(f"- {finding}" for finding in result["findings"]), sep="\n")
    print(f"Report: {out / 'report.html'}")


def segment(args: list[str]) -> None:
    from slicewise.workflows.segment import segment
    from slicewise_core.segmentation.solidity import SoliditySegmenter

    parser = _parser("segment", "The folder for the masks.")
    add_checkpoint(parser, required=False)
    parser.add_class_arguments(SoliditySegmenter, "segmenter")
    given, typed = parser.parse_args(args), parser.parse_args(args, defaults=False).as_dict()
    method: dict[str, Any]
    if given.ckpt_path:
        from slicewise.workflows.segment.checkpoint import Trained

        if typed.get("segmenter"):
            raise SlicewiseError(
                "--segmenter sets the threshold method, which --ckpt_path replaces."
            )
        out, device = Path(given.out).expanduser(), choose_device(given.device)
        trained = Trained(given.ckpt_path, typed.get("data", {}), device, given.trust)
        announce(slices := trained.source.open(labelled=False), device)
        print(trained.segmenter.summary())
        method = {"segmenter": trained.segmenter, "scorer": trained.score}
    else:
        method = {"segmenter": construct(SoliditySegmenter, given.segmenter.as_dict())}
        slices, out, device = _open(given)
        if given.segmenter.min_overlap and slices.table["is_volume"].any():
            print("Each volume keeps one lesion; --segmenter.min_overlap 0 keeps every slice's.")
    with locked(out):
        result = segment(slices, out, device=device, overwrite=given.overwrite, **method)
    print(f"{result['slices']:,} masks, {result['empty']:,} of them empty: {out}")
    if result["volumes"]:
        print(f"NIfTI masks, and their millilitres: {out / 'volumes.csv'}")
    for note in result["notes"]:
        print(note)
    if result["scores"]:
        from slicewise.cli.printing import print_outline_scores

        print_outline_scores(result["scores"])
        print(f"Report: {out / 'report.html'}")


def denoise(args: list[str]) -> None:
    from slicewise.cli.printing import print_table
    from slicewise.workflows.denoise import denoise

    parser = _parser("denoise", "The folder for denoise.csv and denoise.png.")
    own = parser.add_function_arguments(denoise, skip={"slices", "out", "device", "overwrite"})
    given = parser.parse_args(args)
    slices, out, device = _open(given)
    settings = {name: given[name] for name in own}
    with locked(out):
        result = denoise(slices, out, device=device, overwrite=given.overwrite, **settings)
    print_table(
        ("Denoiser", "Setting", "MSE", "SNR, dB", "PSNR, dB"),
        (
            (
                row["denoiser"],
                f"{row['setting']} {row['value']:g}" if row["denoiser"] != "none" else "",
                *(f"{row[score]:.1f}" for score in ("mse", "snr", "psnr")),
            )
            for row in result["ranking"]
        ),
    )
    print(f"Best: {result['best']['denoiser']}. Plot: {out / 'denoise.png'}")
