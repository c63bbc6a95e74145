"""Predicting with a checkpoint, on any devices."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from slicewise.runs.config import Config
from slicewise.runs.inference import open_checkpoint
from slicewise.runs.opening import announce
from slicewise.runs.thresholds import keep_aim
from slicewise.workflows.predict.outputs import Outputs, Prediction, finish
from slicewise_core import distributed
from slicewise_core.data.slices import SliceSet
from slicewise_core.features.prefetch import Prefetch
from slicewise_core.features.screening import open_for


def predict(
    checkpoint: str | Path, config: Config, outputs: Outputs, trust: Sequence[str]
) -> Prediction:
    """Predict and write. Every process gets the result, and the first writes it."""
    model, job = open_checkpoint(checkpoint, config, trust)
    keep_aim(job, model.recipe)
    trainers = job.trainers

    @cache
    def read() -> SliceSet:
        if trainers.leads:
            outputs.check([job.data.source])
        # With several processes, each extracts its own share afterwards.
        early = model.recipe.extractors if trainers.processes == 1 else ()
        with Prefetch(early, job.device) as listener:
            options = replace(job.data.source_options, skip_bad=True)
            slices = open_for(model.recipe.extractors, options, False, listener)
        if trainers.leads:
            outputs.check([], slices)
            announce(slices, job.device, trainers.processes)
        return slices

    with job.on_every_device(read):
        slices = read()
        features = model.features(slices)
        table, subjects = model.predict_patients(slices, features)
        prediction = finish(slices, table, subjects)
        if trainers.leads:
            outputs.write(prediction)
    if outputs.report and trainers.leads:
        from slicewise.workflows.explain import Explainer
        from slicewise.workflows.predict.pages import Pages, Verdicts, describe_model

        recipe, explainer = model.recipe, Explainer(model, of_verdicts=True)
        about = describe_model(
            checkpoint, recipe, recipe.pooling.describe(), slices, explainer.method
        )
        with distributed.alone():
            verdicts = Verdicts(
                recipe, recipe.pooling.negative, table, subjects, features, explainer
            )
            Pages(slices).write(outputs.report, verdicts, about)
    return prediction
