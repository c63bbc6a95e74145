"""Reproduce the five papers' tables on the nearest public data, as Markdown.

    python scripts/reproduce.py DATA OUT [--papers fesae alzheimer]

docs/results.md says what DATA holds. Finished runs in OUT are used again, and a killed one resumes.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import slicewise
from slicewise.runs.config import Config, load_config
from slicewise_core.files import write_csv
from slicewise_core.memory import reuse_freed_memory
from slicewise_core.report.page import decimal, percent

Metrics = dict[str, Any]
Row = dict[str, str]
Tables = Iterator[tuple[str, list[Row]]]

PROTOCOLS: dict[str, dict[str, Any]] = {
    "Random split": {"data.grouped": False},
    "Grouped": {"data.grouped": True},
}


def step(name: str, **arguments: Any) -> Config:
    return {"class_path": name, "init_args": arguments}


def on_fesae_features(classifier: Config) -> Config:
    extractor = load_config("fesae")["model"]["init_args"]["extractor"]
    steps = [step("sklearn.preprocessing.StandardScaler"), classifier]
    return {"model": step("lightning_modules.EstimatorHead", extractor=extractor, steps=steps)}


def accuracy(metrics: Metrics) -> str:
    interval = metrics["intervals"]["accuracy"]
    limits = f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
    return percent(metrics["accuracy"]) + limits


def macro(metrics: Metrics, *scores: str) -> Row:
    classes = metrics["per_class"].values()
    means = {name: np.mean([each[name] or 0 for each in classes]) for name in scores}
    return {name.replace("_", " ").capitalize(): decimal(mean) for name, mean in means.items()}


class Study:
    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out = data, out

    def run(self, workflow: Any, name: str, config: Any, source: Path, **options: Any) -> Metrics:
        folder = self.out / re.sub(r"\W+", "-", name.lower())
        settings = {"trainer.enable_progress_bar": False, **options}
        metrics = workflow(config, source, out=folder, settings=settings, resume=True)
        if "as_given" in metrics:  # Scored whole, as in the papers; members have no such score.
            return metrics | metrics["as_given"] | {"members": {}}
        return metrics

    def crossval(self, name: str, config: Any, source: Path, **options: Any) -> Metrics:
        return self.run(slicewise.crossval, name, config, source, **options)

    def without_folds(self, manifest: str) -> Path:
        source, copy = self.data / manifest, self.out / manifest.replace("/", "-")
        table = pd.read_csv(source, dtype=str, keep_default_na=False).drop(columns="fold")
        for column in table.columns.intersection(["path", "mask"]):
            table[column] = [str((source.parent / path).resolve()) for path in table[column]]
        write_csv(copy, table)
        return copy

    def fesae(self) -> Tables:
        sources = {name: self.data / f"four-class/{name}.csv" for name in ("paper", "matched")}
        models = {
            "FESAE": "fesae",
            "Plain SAE": load_config("fesae", settings={"model.alpha": 1}),
            "Logistic regression": on_fesae_features(
                step("sklearn.linear_model.LogisticRegression", max_iter=500)
            ),
            "ANN": on_fesae_features(step("sklearn.neural_network.MLPClassifier")),
            "Random forest": on_fesae_features(step("sklearn.ensemble.RandomForestClassifier")),
        }
        for share in (30, 40):
            rows = []
            for name, config in models.items():
                random, grouped = (
                    self.run(
                        slicewise.fit,
                        f"{name} {share} {protocol}",
                        config,
                        sources["paper"],
                        **options | {"data.test_fraction": share / 100},
                    )
                    for protocol, options in PROTOCOLS.items()
                )
                scores = macro(random, "precision", "recall", "specificity", "f1")
                rows.append(
                    {
                        "Model": name,
                        "Random split": percent(random["accuracy"]),
                        **scores,
                        "Grouped": percent(grouped["accuracy"]),
                    }
                )
            yield f"paper.csv, {100 - share}:{share}", rows

        variants: dict[str, dict[str, Any]] = {
            "As shipped": {},
            "Grey, not colour": {"model.extractor.colour_map": "gray"},
            "No enhancement (α = 1)": {"model.alpha": 1},
            "No pretraining (α = 0.7)": {"model.pretrain_epochs": 0, "model.alpha": 0.7},
        }
        runs: dict[tuple[str, str], dict[str, Any]] = {("paper", "As shipped"): {}} | {
            ("matched", name): each for name, each in variants.items()
        }
        yield (
            "Fixed folds, and the ablation",
            [
                {
                    "Set": source,
                    "Variant": name,
                    "Accuracy": accuracy(
                        self.crossval(f"fesae {source} {name}", "fesae", sources[source], **options)
                    ),
                }
                for (source, name), options in runs.items()
            ],
        )

    def xg_ada_rf(self) -> Tables:
        voters = {
            name: step(f"sklearn.linear_model.{name}")
            for name in ("LogisticRegression", "SGDClassifier")
        }
        linear = step("slicewise_core.estimators.voting.WeightedVote", members=voters)
        options = {"model.steps.WeightedVote.bystanders.logistic + SGD": linear}
        fixed = self.data / "tumor-binary.csv"
        original = {"model.extractor": "slicewise_core.features.glcm_statistics.GlcmStatistics"}
        scaled = [
            step("sklearn.preprocessing.StandardScaler"),
            load_config("xg-ada-rf")["model"]["init_args"]["steps"][-1],
        ]
        runs = {
            "Fixed folds": self.crossval("xg fixed", "xg-ada-rf", fixed, **options),
            "Grouped holdout": self.run(
                slicewise.fit, "xg grouped", "xg-ada-rf", self.data / "tumor-binary", **options
            ),
            "Fixed folds, no CNN": self.crossval(
                "xg original", "xg-ada-rf", fixed, **original | {"model.steps": scaled} | options
            ),
        }
        yield "tumor-binary.csv", _members(runs, "Vote")
        classes = runs["Fixed folds"]["per_class"]
        scores = ("accuracy", "precision", "recall", "f_beta", "roc_auc", "log_loss")
        yield (
            "The vote by class, fixed folds",
            [
                {"Class": name} | macro({"per_class": {name: each}}, *scores)
                for name, each in classes.items()
            ],
        )

    def glcm_stacking(self) -> Tables:
        pooled, fixed = self.data / "tumor-type", self.data / "tumor-type.csv"
        for recipe in ("glcm-stacking-paper", "glcm-stacking", "glcm-stacking-forest"):
            runs = {
                protocol: self.crossval(f"{recipe} {protocol}", recipe, pooled, **options)
                for protocol, options in PROTOCOLS.items()
            }
            runs["Fixed folds"] = self.crossval(f"{recipe} fixed", recipe, fixed)
            yield recipe, _members(runs, "Stack")

    def radiomics_svm(self) -> Tables:
        sources = {
            "benign-malignant": self.data / "benign-malignant",
            "glioma-masks": self.without_folds("glioma-masks/manifest.csv"),
        }
        yield (
            "Five folds",
            [
                {"Set": name}
                | {
                    protocol: accuracy(
                        self.crossval(
                            f"radiomics {name} {protocol}", "radiomics-svm-paper", source, **options
                        )
                    )
                    for protocol, options in PROTOCOLS.items()
                }
                for name, source in sources.items()
            ],
        )

    def alzheimer(self) -> Tables:
        fixed, loose = (
            self.data / "dementia/manifest.csv",
            self.without_folds("dementia/manifest.csv"),
        )
        rows = []
        for classes in (["AD", "MCI", "NC"], ["AD", "NC"], ["MCI", "NC"], ["AD", "MCI"]):
            task, options = ", ".join(classes), {"data.classes": classes}
            random = self.crossval(
                f"alzheimer {task} random",
                "alzheimer",
                loose,
                **options | PROTOCOLS["Random split"],
            )
            apart = self.crossval(f"alzheimer {task}", "alzheimer", fixed, **options)
            subjects = apart["subjects"]
            rows.append(
                {
                    "Classes": task,
                    "Random split, slices": percent(random["balanced_accuracy"]),
                    "Fixed folds, slices": percent(apart["balanced_accuracy"]),
                    "Fixed folds, subjects": percent(subjects["balanced_accuracy"]),
                    "AUC of first against last": decimal(
                        subjects["pairwise_auc"][classes[0]][classes[-1]]
                    ),
                }
            )
        yield "Balanced accuracy on dementia", rows


def _members(runs: dict[str, Metrics], whole: str) -> list[Row]:
    names = dict.fromkeys(name for each in runs.values() for name in each.get("members", {}))
    return [
        {"Model": whole} | {protocol: accuracy(metrics) for protocol, metrics in runs.items()},
        *(
            {"Model": name}
            | {
                protocol: percent(metrics["members"].get(name, {}).get("accuracy"))
                for protocol, metrics in runs.items()
            }
            for name in names
        ),
    ]


def main() -> None:
    papers = ("fesae", "xg-ada-rf", "glcm-stacking", "radiomics-svm", "alzheimer")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--papers", nargs="+", choices=papers, default=papers)
    args = parser.parse_args()
    reuse_freed_memory()
    for paper in args.papers:
        for title, rows in getattr(Study(args.data, args.out), paper.replace("-", "_"))():
            lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
            print(f"\n### {paper}: {title}\n")
            print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
