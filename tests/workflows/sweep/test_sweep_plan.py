import optuna
import pytest
import yaml

from slicewise.runs.config import read_yaml, shipped, summary
from slicewise.workflows.sweep.plan import Parameter, Plan
from slicewise.workflows.sweep.workers import _indices, placements
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import build

ALPHA = {"model.alpha": {"values": [0.5, 1.0]}}


def read(tmp_path, settings=None, overlays=(), **content):
    path = tmp_path / "search.yaml"
    path.write_text(yaml.safe_dump({"config": "fesae", "parameters": ALPHA} | content))
    return Plan.read(path, overlays, None, settings or {})


def draws(spec, count=80):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [Parameter.parse(spec).suggest(study.ask(), "x") for _ in range(count)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"value": "one"}, ["one"]),
        (
            {"values": [1, 1.0, True, None, [5, 2], {"a": 1}]},
            [1, 1.0, True, None, [5, 2], {"a": 1}],
        ),
        ({"min": 2, "max": 5}, [2, 3, 4, 5]),
        ({"distribution": "q_uniform", "min": 50, "max": 200, "q": 50}, [50, 100, 150, 200]),
        ({"distribution": "q_uniform", "min": 0.1, "max": 0.3, "q": 0.1}, [0.1, 0.2, 0.3]),
        ({"distribution": "q_log_uniform_values", "min": 8, "max": 32, "q": 8}, [8, 16, 24, 32]),
    ],
)
def test_discrete_parameters_give_exactly_their_values(spec, expected):
    assert set(map(repr, draws(spec))) == set(map(repr, expected))


def test_a_log_scale_spreads_over_the_decades():
    ends = {"min": 1e-4, "max": 1.0}
    logged, plain = draws(ends | {"distribution": "log_uniform_values"}), draws(ends)
    assert all(1e-4 <= value <= 1 for value in logged + plain)
    assert 25 < sum(value < 0.01 for value in logged) < 55
    assert sum(value < 0.01 for value in plain) < 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"parameters": {}}, "needs `parameters`"),
        ({"parameters": {"model.alpha": [1, 2]}}, "model.alpha.*`values`"),
        ({"parameters": {"model.alpha": {"values": []}}}, "not empty"),
        ({"parameters": {"model.alpha": {"min": 1}}}, "`min` and `max`"),
        ({"parameters": {"model.alpha": {"min": 2, "max": 1}}}, "cannot pass"),
        ({"parameters": {"model.alpha": {"min": "a", "max": 1}}}, "numbers"),
        ({"parameters": {"model.alpha": {"min": 0, "max": 1, "distribution": "beta"}}}, "one of"),
        ({"parameters": {"data.test_fraction": {"values": [0.1]}}}, "one split"),
        ({"parameters": {"data.source": {"values": ["a"]}}}, "one data set"),
        ({"parameters": {"trainer.devices": {"values": [1, 2]}}}, "worker's device"),
        ({"parameters": {"model.alpha": {"min": 0.1, "max": 1}}, "method": "grid"}, "A grid"),
        ({"metric": {"name": "test/accuracy"}}, "metric is one of"),
        ({"metric": {"name": "log_loss", "goal": "maximize"}}, "metric is one of"),
        ({"method": "guess"}, "method is one of"),
        ({"command": []}, "entry 'command'"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, content, message):
    with pytest.raises(SlicewiseError, match=message):
        read(tmp_path, **content)


def test_nested_parameters_and_a_recipe_beside_the_sweep(tmp_path):
    (tmp_path / "mine.yaml").write_text("data: {val_fraction: 0.3}")
    nested = {"model": {"parameters": {"alpha": {"values": [1]}}}}
    plan = read(tmp_path, config=["fesae", "mine.yaml"], parameters=nested, overlays=["wandb"])
    assert list(plan.parameters) == ["model.alpha"]
    assert plan.config["data"]["val_fraction"] == 0.3
    assert plan.config["wandb"]["enabled"]


def test_an_option_fixes_the_parameters_that_it_covers(tmp_path):
    plan = Plan.read("fesae", (), None, {"model.pretrain_epochs": 3, "model.init_args.alpha": 1.0})
    assert list(plan.parameters) == ["model.penalties.sparsity", "model.penalties.proportion"]
    assert plan.config["data"]["val_fraction"] == 0.2
    with pytest.raises(SlicewiseError, match="nothing to search"):
        read(tmp_path, {"model.alpha": 1})


@pytest.mark.parametrize("name", ["fesae", "xg-ada-rf", "finetune"])
def test_a_shipped_sweep_builds_and_has_a_twin_for_the_agent(name):
    plan, path = Plan.read(name, (), None, {}), shipped("sweeps")[name]
    config = plan.config_with({key: each.example() for key, each in plan.parameters.items()})
    assert build(config["model"]).feature_names
    assert summary(path).endswith(".")
    assert read_yaml(shipped("sweeps/wandb")[name])["parameters"] == read_yaml(path)["parameters"]


def test_the_fesae_sweep_holds_the_papers_epoch_grid():
    parameters = Plan.read("fesae", (), None, {}).parameters
    grid = [list(map(int, parameters[f"model.pretrain_epochs.{n}"].choices)) for n in range(3)]
    assert grid == [[*range(300, 801, 100)], [*range(250, 501, 50)], [*range(50, 301, 50)]]


def test_each_worker_gets_one_device():
    places = placements({"accelerator": "cpu", "devices": 3, "strategy": "ddp"})
    assert [(place["devices"], place["strategy"]) for place in places] == [(1, "auto")] * 3
    named = [_indices({"devices": devices}, 2) for devices in ("auto", 2, [1, 3], "1,3")]
    assert named == [[0, 1], [0, 1], [1, 3], [1, 3]]
