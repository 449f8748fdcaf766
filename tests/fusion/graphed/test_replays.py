"""With `cuda_graphs=True` a loop gets what it gets without."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convweld as cw
from convweld.fusion.graphed import replays
from convweld.runtime import cuda_graphs
from convweld.runtime.errors import InputError
from tests.fusion.graphed.support import Net, batch, trained, unit
from tests.support.checks import DEVICE
from tests.support.training import noise, randomized

STEPS = 6
REPLAYED = STEPS - replays.ORDINARY_CALLS


class Pyramid(nn.Module):
    """Its outputs are made from each other, but for the last."""

    def __init__(self):
        super().__init__()
        self.low, self.high, self.head, self.apart = unit(), unit(), nn.Conv2d(8, 1, 1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        low = self.low(x)
        high = self.high(low)
        return low, high, self.head(high) + low.mean(), self.apart(x)


def plain(model, step, differentiates=False):
    (out := model(batch(step).requires_grad_(differentiates))).square().sum().backward()
    return out


def same(body, model=None, steps=STEPS):
    """Runs the loop without graphs and with. Returns the second model."""
    model = randomized(model or Net())
    models = [cw.fuse(copy.deepcopy(model), cuda_graphs=graphs) for graphs in (False, True)]
    expected, found = (trained(each, body, steps) for each in models)
    torch.testing.assert_close(found, expected)
    return models[1]


def reason(model):
    return model.forward.why_not_replayed({})


def test_a_plain_loop_that_keeps_its_outputs(counts):
    assert not reason(same(plain))
    assert counts == {"__init__": 1, "forward": REPLAYED, "backward": REPLAYED}


def test_gradients_accumulate(counts):
    same(lambda model, step: [plain(model, 3 * step + part) for part in range(3)], steps=2)
    assert counts["backward"] == REPLAYED


def test_two_forwards_before_one_backward(counts):
    def body(model, step):
        first, second = model(batch(step)), model(batch(step + 100))
        (first * second).sum().backward()
        return first, second

    same(body)
    assert counts == {"__init__": 2, "forward": 2 * STEPS - 2, "backward": 2 * STEPS - 2}


def test_more_forwards_than_pools(counts, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_POOLS", 2)
    model = same(
        lambda model, step: sum(model(batch(step + part)).sin().sum() for part in range(3)).backward(), steps=3
    )
    assert counts["backward"] == 4 and "waiting for their backward" in reason(model)


def test_a_forward_with_no_backward_gives_its_pool_back(counts):
    def body(model, step):
        looked = model(batch(step + 100)).detach()
        return looked, plain(model, step)

    same(body)
    assert counts["__init__"] == 1 and counts["backward"] == STEPS - 1


def test_sizes_that_change_share_a_pool_and_a_bounded_number_of_graphs(counts, monkeypatch):
    monkeypatch.setattr(replays, "MOST_RECORDINGS", 2)

    def body(model, step):
        (out := model(batch(step, 2 + step % 3, 5 + step % 3))).square().sum().backward()
        return out

    model = same(body, steps=18)
    assert counts["__init__"] == 2 and counts["backward"] >= 6 and len(cuda_graphs._alive()) == 1
    assert "2 graphs already" in reason(model)


def _replace_head(model):
    model.head.weight = nn.Parameter(model.head.weight.detach() * 2)


def _move(model):
    model.body[0].weight.data = model.body[0].weight.data * 2


CHANGES = {
    "momentum": lambda model: setattr(model.body[1], "momentum", 0.7),
    "a layer frozen": lambda model: model.body[0].requires_grad_(False),
    "eval": lambda model: model.eval(),
    "a parameter replaced": _replace_head,
    "a parameter moved": _move,
    "a state loaded": lambda model: model.load_state_dict({name: 2 * v for name, v in model.state_dict().items()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_and_replay_goes_on(change, counts):
    def body(model, step):
        if step == 4:
            CHANGES[change](model)
        if step == 8:
            model.train()
        return plain(model, step)

    same(body, steps=9)
    assert counts["backward"] >= 5


@pytest.mark.parametrize("part", ["body", "head"])
def test_a_layer_that_is_thawed_after_the_capture_learns(part, counts):
    def body(model, step):
        getattr(model, part).requires_grad_(step >= 4)
        return plain(model, step)

    same(body, steps=8)
    assert counts["backward"] == 4


def test_a_momentum_that_changes_at_every_step(counts):
    def body(model, step):
        model.body[1].momentum = 0.1 + 0.05 * step
        return plain(model, step)

    same(body)
    assert not counts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_a_forward_and_its_backward(mode, counts):
    def body(model, step):
        out = model.train()(batch(step))
        with mode():
            looked = model.eval()(batch(step + 100))
        out.square().sum().backward()
        return out, looked

    same(body)
    assert counts == {"__init__": 2, "forward": 2 * REPLAYED, "backward": REPLAYED}


def test_autocast(counts):
    def body(model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            out = model(batch(step))
        out.float().square().sum().backward()
        return out

    same(body)
    assert counts["backward"] == REPLAYED


def test_dropout_draws_the_same_new_masks(counts):
    same(plain, Net(dropout=0.5))
    assert counts["backward"] == REPLAYED


def test_a_hook_that_is_added_later_fires(counts):
    def body(model, step):
        seen = []
        handles = [model.head.weight.register_hook(lambda gradient: seen.append(gradient.clone()))]
        if step == 4:
            handles.append(model.body.register_forward_hook(lambda _, __, out: seen.append(out.detach())))
        plain(model, step)
        for handle in handles:
            handle.remove()
        return seen

    same(body)
    assert counts["backward"] >= 2


def test_the_input_gets_its_gradient_and_the_output_may_be_changed(counts):
    def body(model, step):
        x = batch(step).requires_grad_()
        model(x).mul_(2).square().sum().backward()
        return x.grad, torch.tensor(x.grad.stride())

    same(body)
    assert counts["backward"] == REPLAYED


def penalized(model, step):
    x = batch(step).requires_grad_()
    out = model(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (out.square().sum() + slope.square().sum()).backward()
    return slope


def twice(model, step):
    out = model(batch(step).requires_grad_())
    out.sum().backward(retain_graph=True)
    out.square().sum().backward()


def many_at_once(model, step):
    x = batch(step).requires_grad_()
    out = model(x)
    return torch.autograd.grad(out, x, noise((4, *out.shape), seed=1), is_grads_batched=True)


@pytest.mark.parametrize("unusual", [penalized, twice, many_at_once])
def test_an_unusual_backward_after_the_capture(unusual, counts):
    model = Net(dropout=0.0 if unusual is many_at_once else 0.5)
    same(lambda model, step: unusual(model, step) if step in (3, 4) else plain(model, step, True), model)
    assert counts["forward"] == REPLAYED and counts["backward"] >= 2


def test_a_backward_that_is_always_unusual_ends_the_replay(counts):
    def body(model, step):
        model(batch(step)).sum().backward(retain_graph=True)

    assert "more than once" in reason(same(body, steps=8))
    assert counts["forward"] == 3


def test_a_buffer_that_forward_reads_and_advances_is_seen_as_it_was(counts):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(1))

        def forward(self, x):
            self.gain.add_(0.5)
            return super().forward(x) * self.gain.clone()

    same(twice, Counting())
    assert counts["forward"] == REPLAYED


def test_stocks_errors(counts):
    model = same(plain, steps=3)
    out = plain(model, 0)
    with pytest.raises(RuntimeError, match="a second time"):
        out.sum().backward()
    out = model(batch(0))
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    assert counts["forward"] == 3


def test_outputs_that_get_no_gradient_leave_their_parameters_without_one(counts):
    def body(model, step):
        low, _, score, apart = model(batch(step))
        (score.square().mean() + (low.mean() + apart.mean() if step == 4 else 0)).backward()
        return torch.tensor(model.apart.weight.grad is None)

    same(body, Pyramid())
    assert counts["backward"] == REPLAYED - 1


@pytest.mark.parametrize("how", ["grad", "retain_grad", "hook"])
def test_the_gradient_of_an_output_that_others_are_made_from(how, counts):
    def body(model, step):
        low, high, score, _ = model(batch(step))
        loss = score.square().mean() + high.square().mean()
        if step != 4:
            return loss.backward()
        if how == "grad":
            return torch.autograd.grad(loss, [low, high])
        low.retain_grad() if how == "retain_grad" else high.register_hook(torch.neg)
        loss.backward()
        return low.grad if how == "retain_grad" else None

    same(body, Pyramid())
    assert counts["forward"] == REPLAYED and counts["backward"] == REPLAYED - 1


def test_outputs_that_share_nothing_have_a_backward_each(counts):
    def body(model, step):
        _, _, score, apart = model(batch(step))
        score.square().mean().backward()
        apart.square().mean().backward()

    same(body, Pyramid())
    assert counts["backward"] == REPLAYED


class Writing(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Viewing(Net):
    def forward(self, x):
        out = super().forward(x)
        self.first = out[0]
        return out


class Checkpointing(Net):
    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False).mean((2, 3)))


@pytest.mark.parametrize(("kind", "why"), [(Writing, "in place"), (Viewing, "a view"), (Checkpointing, "checkpoint")])
def test_what_cannot_be_replayed_runs_the_ordinary_way(kind, why, counts):
    assert why in reason(same(plain, kind(), steps=4)) and not counts["forward"]


def test_explain_says_why(counts):
    assert "Not replayed" not in str(cw.explain(same(plain, steps=3), batch(0)))
    assert "its forward changes an input" in str(cw.explain(same(plain, Writing(), steps=3)))
    unused = cw.fuse(randomized(Checkpointing()), cuda_graphs=True)
    assert "checkpoint, whose work on the host" in str(cw.explain(unused, batch(0)))


def test_too_little_memory(counts, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "bytes_held", lambda: 2**50)
    assert "memory" in reason(same(plain)) and not counts["forward"]


def test_a_recording_shows_a_replayed_step():
    model = same(plain, steps=3)
    with cw.record() as replayed:
        plain(model, 0)
    with cw.record() as ordinary:
        plain(cw.fuse(model), 0)
    assert replayed == ordinary and replayed


def test_copies_and_pickles_keep_the_setting(counts):
    model = same(plain, steps=3)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        counts.clear()
        trained(twin, plain, 3)
        assert counts["backward"] == 1


@pytest.mark.parametrize("end", ["unfuse", "del"])
def test_the_graphs_end_with_the_fusion_and_a_backward_that_is_due_still_runs(end):
    model = same(plain, steps=3)
    stock, weight = cw.unfuse(copy.deepcopy(model)), model.head.weight
    out = model(batch(0))
    (pool,) = cuda_graphs._alive()
    assert len(pool.graphs) == 2
    if end == "unfuse":
        cw.unfuse(model)
    else:
        del model
    assert not pool.graphs
    expected = torch.autograd.grad(stock(batch(0)).sum(), stock.head.weight)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), weight), expected)


def test_the_setting_is_checked():
    with pytest.raises(InputError, match="cuda_graphs"):
        cw.fuse(Net(), cuda_graphs="yes")


class Waiting(Net):
    """It reads a result on the host, where Dynamo does not see it."""

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            factor = torch.linalg.inv(torch.eye(3, device=x.device) * 2)
        return super().forward(x) @ factor


class Constant(Net):
    def forward(self, x):
        return super().forward(x) * torch.tensor([1.0, 2.0, 3.0], device=x.device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Waiting, Constant])
def test_a_capture_that_fails_spoils_nothing(kind, counts):
    assert "cannot be captured" in reason(same(plain, kind(dropout=0.5))) and not torch.is_autocast_enabled(DEVICE)
    same(plain, Net(dropout=0.5))
    assert counts["backward"] == REPLAYED


@pytest.mark.gpu
def test_inside_the_users_own_graph(counts):
    model, x = cw.fuse(randomized(Net()).eval(), cuda_graphs=True), batch(0)
    with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
        expected = [model(x) for _ in range(4)][-1]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = model(x)
        graph.replay()
        assert torch.equal(found, expected) and counts["forward"] == 2


def large(model, step):
    model(noise((64, 8, 256, 256), seed=step)).square().sum().backward()


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_unfuse_gives_the_memory_back(counts):
    model = cw.fuse(randomized(Net()), cuda_graphs=True)
    trained(model, large, 2)
    before = reserved()
    trained(model, large, 2)
    assert counts["backward"] == 2 and reserved() > before + 2**28
    cw.unfuse(model)
    assert reserved() < before + 2**25


@pytest.mark.gpu
def test_a_loop_that_nearly_fills_the_gpu(counts):
    model, before = cw.fuse(randomized(Net()), cuda_graphs=True), reserved()
    trained(model, large, 2)
    allowed = before + 1.3 * (torch.cuda.memory_reserved() - before)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        trained(model, large, 3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "memory" in reason(model)
