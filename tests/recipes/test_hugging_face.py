"""Accelerate, and the Trainer that is built on it."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
from safetensors.torch import load_file

import convweld as cw
from tests.support import recipes
from tests.support.checks import DEVICE, assert_conforms
from tests.support.recipes import assert_opens_without_convweld, assert_trained_fused


def forget_precision():
    """Accelerate keeps it for the whole process."""
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    forget_precision()
    yield
    forget_precision()


def three_ways(title, changes, in_float32, **given):
    """Fused and stock in bfloat16, as the recipe is written, and stock in float32 to judge them by."""
    ours, stock = (recipes.run(title, changes, fused=fused, **given) for fused in (True, False))
    forget_precision()
    return ours, stock, recipes.run(title, changes | in_float32, fused=False, **given)


def assert_trained_as_well(scripts, start):
    for sides in zip(*(recipes.change(script.model, start) for script in scripts), strict=True):
        assert sides[2].any()
        assert_conforms(*sides, dtype=torch.bfloat16)


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=4)
    start = transformers.ResNetForImageClassification(config)
    start.save_pretrained(tmp_path / "small")
    # The Trainer drops the column that the forward's signature lacks. Its collator could not stack that one.
    dataset = [{"pixel_values": x, "labels": y, "source": {}} for x, y in recipes.loader(16).dataset]
    short = "num_train_epochs=1, per_device_train_batch_size=4, optim='sgd', learning_rate=0.1, report_to='none'"
    changes = {
        "microsoft/resnet-50": str(tmp_path / "small"),
        "num_train_epochs=3": f"{short}, use_cpu=device == 'cpu'",
    }
    ours, *_ = scripts = three_ways("Hugging Face Trainer", changes, {"bf16=True": "bf16=False"}, dataset=dataset)
    assert_trained_fused(ours.calls, norms=3, steps=3)
    assert_trained_as_well(scripts, start.state_dict())

    def read(folder):
        torch.load(folder / "training_args.bin", weights_only=False)
        return transformers.AutoModelForImageClassification.from_pretrained(folder).state_dict()

    assert_opens_without_convweld(lambda: read(ours.folder / "output" / "checkpoint-3"), ours.model)
    assert_opens_without_convweld(lambda: read(ours.folder / "trained"), ours.model)


def test_accelerate():
    given = {"net": recipes.small_net(), "loader": recipes.loader()}
    ours, *_ = scripts = three_ways("Accelerate", {}, {'"bf16"': '"no"'}, **given)
    assert_trained_fused(ours.calls, norms=1, steps=3)
    assert_trained_as_well(scripts, given["net"].state_dict())
    assert_opens_without_convweld(lambda: load_file(ours.folder / "checkpoint" / "model.safetensors"), ours.model)


@pytest.fixture
def accelerator():
    return pytest.importorskip("accelerate").Accelerator(mixed_precision="bf16")


def call(model):
    """The output, and the convolutions that ran fused. A forward that is not captured leaves its own to PyTorch."""
    with cw.record() as calls:
        out = model(torch.linspace(-1, 1, 768, device=DEVICE).view(4, 3, 8, 8))
    return out, sum(call.op == "conv" for call in calls)


def test_a_copy_of_a_prepared_model_runs_fused_on_its_own_weights(accelerator):
    model = accelerator.prepare(cw.fuse(recipes.small_net()))
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    twin, (expected, _) = copy.deepcopy(model), call(model)
    model[0].weight.data.zero_()
    found, fused = call(twin)
    assert torch.equal(found, expected) and fused == 1


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_unwrapping_gives_the_fused_model_back(accelerator, duplicate):
    stock = recipes.small_net().to(DEVICE)
    model = duplicate(accelerator.prepare(cw.fuse(copy.deepcopy(stock))))
    found, fused = call(pickle.loads(pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False))))
    torch.testing.assert_close(found, call(stock)[0])
    assert fused == 1
    assert b"convweld" not in pickle.dumps(cw.unfuse(model))


@pytest.mark.parametrize(
    "duplicate",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), cw.fuse],
)
def test_a_forward_that_an_older_accelerate_bound_again_stays_fused(duplicate):
    stock = recipes.small_net().to(DEVICE)
    model, other = (cw.fuse(copy.deepcopy(stock)) for _ in range(2))
    for each in model, other:
        each.forward = MethodType(each.forward.__func__, each)
    found, fused = call(duplicate(model))
    torch.testing.assert_close(found, call(stock)[0])
    assert fused == 1 and "forward" not in vars(cw.unfuse(other))


def test_unfuse_reaches_under_the_wrapper(accelerator):
    stock = recipes.small_net()
    model, stock = accelerator.prepare(cw.fuse(copy.deepcopy(stock)), stock)
    found, fused = call(cw.unfuse(model))
    assert torch.equal(found, call(stock)[0]) and fused == 0
    assert call(accelerator.unwrap_model(model, keep_fp32_wrapper=False))[1] == 0


def test_a_prepared_model_compiles_as_one_graph(accelerator):
    model = accelerator.prepare(cw.fuse(recipes.small_net()))
    found, fused = call(torch.compile(model, fullgraph=True, backend="eager"))
    torch.testing.assert_close(found, call(model)[0])
    assert fused == 1
