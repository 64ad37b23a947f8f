"""An accelerated model means what the original does, whatever its Python gets up to."""

import copy
import inspect
import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import run_python

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch_models import Net, assert_same, check, conv, one_thread, ready, torch_calls  # noqa: F401

from fastconv.torch import accelerate

X = torch.randn(2, 4, 6, 7, generator=torch.Generator().manual_seed(0))


def block():
    return ready(nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(inplace=True), conv(), nn.ReLU()))


def aliased(self, x):
    y = z = self.a(x)
    y += x
    y.relu_()
    return z - self.b(y)


def overwrites_its_input(self, x):
    y = self.a(x)
    x.mul_(2)
    x += self.b(y)
    return y + x


def reads_what_was_added_to(self, x):
    y = z = self.a(x)
    y += self.b(x)
    return z


def shares_a_module(self, x):
    return self.norm(self.a(x)) + self.a(x).tanh() * self.a(self.a(x))


def branches(self, x):
    return self.a(x).view(2, -1) if x.sum() > 0 else self.b(x)


def asks_for_the_type(self, x):
    return self.a(x) if isinstance(x, torch.Tensor) else self.b(x)


def counts_in_an_attribute(self, x):
    self.count += 1
    return self.a(x) * self.count


def counts_in_a_list(self, x):
    self.history.append(1)
    return self.a(x) * len(self.history)


def counts_in_a_buffer(self, x):
    self.norm.running_mean.add_(1)
    return self.norm(self.a(x))


def accumulates(self, x):
    total = torch.zeros(2, 4, 6, 7)
    total += self.a(x)
    return total


def catches(self, x):
    try:
        return self.a(x) * float(x.max())
    except TypeError:
        return self.b(x)


@pytest.mark.parametrize(
    "forward",
    [
        aliased,
        overwrites_its_input,
        reads_what_was_added_to,
        shares_a_module,
        branches,
        asks_for_the_type,
        counts_in_an_attribute,
        counts_in_a_list,
        counts_in_a_buffer,
        accumulates,
        catches,
        lambda self, x: self.a(x) if x.device.type == "cpu" else self.b(x),
        lambda self, x: self.a(x) if x.dtype is torch.float32 else self.b(x),
        lambda self, x: self.a(x) if x.dim() in {3, 4} else self.b(x),
        lambda self, x: self.a(x) if x.grad is None else self.b(x),
        lambda self, x: self.a(x) * {7: 3}.get(x.shape[-1], 1),
        lambda self, x: self.a(x) * getattr(x, "gain", 2),
        lambda self, x: self.a(x) * random.random(),
        lambda self, x: self.a(x) * torch.rand(1),
        lambda self, x: functional.dropout(self.a(x), training=True).relu(),
    ],
)
def test_any_forward_keeps_its_meaning(forward):
    model = ready(Net(forward, a=conv(), b=conv(), norm=nn.BatchNorm2d(4), count=0, history=[]))
    fast = accelerate(model)
    for seed, x in enumerate([X, -X, X]):
        results = []
        for module in (fast, model):
            random.seed(seed), torch.manual_seed(seed)
            results.append((module(given := x.clone()), given))
        assert_same(*results)
    assert "conv2d" not in torch_calls(fast, X.clone())


def test_optional_arguments():
    class Masked(nn.Conv2d):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask).relu()

    model = Masked(4, 4, 3)
    fast = check(model, X)
    assert_same([fast(X, X), fast(X, mask=X), fast(x=X)], [model(X, X), model(X, X), model(X)])
    assert list(inspect.signature(fast._model.forward).parameters) == ["x", "mask"]


def test_subclasses():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight / self.weight.std(), self.bias)

    class Shifted(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) + 1

    class Negated(nn.ReLU):
        def forward(self, x):
            return -super().forward(x)

    check(nn.Sequential(Standardised(4, 4, 3), Shifted(4), conv(), Negated()), X)


@pytest.mark.parametrize("late", [False, True])
def test_hooks(late):
    class Recorder:
        def __call__(self, module, inputs, output):
            self.seen = output.clone()

    def hook(model):
        model[0].register_forward_hook(recorder)
        model[1].register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
        model[3].register_forward_hook(lambda module, inputs, output: output - 1)

    model, recorder = nn.Sequential(block()).eval(), Recorder()
    if late:
        hook((fast := accelerate(model)).get_submodule("0"))
    hook(model[0])
    fast = fast if late else accelerate(model)
    assert not vars(recorder)
    assert_same((fast(X), vars(recorder).pop("seen")), (model(X), recorder.seen))
    assert "conv2d" not in torch_calls(fast, X)


def test_a_hook_that_feeds_its_own_model():
    model = Net(lambda self, x: self.body(x) + self.kept, body=block())
    model.body[0].register_forward_hook(lambda module, inputs, output: setattr(model, "kept", output.clone()))
    fast = accelerate(model.eval())
    y = fast(X)
    assert not hasattr(model, "kept")
    assert_same(y, model(X))


def test_global_hooks():
    fast, seen = accelerate(block()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fast(X)
    assert seen.count(nn.Conv2d) == 2 and nn.BatchNorm2d in seen


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_a_hook_makes():
    model = nn.utils.weight_norm(conv()).eval()
    assert_same(accelerate(model)(X), model(X))


def test_the_model_is_left_alone():
    model = block().requires_grad_()
    before, attributes = copy.deepcopy(model.state_dict()), [dict(vars(module)) for module in model.modules()]
    fast = accelerate(model)
    y = fast(X)
    assert_same(dict(model.state_dict()), dict(before))
    assert attributes == [vars(module) for module in model.modules()]
    assert model(X).requires_grad and not y.requires_grad
    model[0].weight.data.zero_()
    assert torch.equal(fast(X), y)


def test_changes_to_the_copy_take_effect():
    model, other = (
        ready(Net(lambda self, x: self.body(x) * self.gain, body=block(), gain=1)) for _ in range(2)
    )
    other.body[0].weight += 1
    fast = check(model, X)
    fast.load_state_dict(other.state_dict())
    assert_same(fast(X), other(X))
    assert "conv2d" not in torch_calls(fast, X) and fast.state_dict().keys() == other.state_dict().keys()
    for change in lambda m: setattr(m, "gain", 2), lambda m: m.body[3].weight.neg_(), lambda m: m.body.pop(1):
        change(fast), change(other)
        assert_same(fast(X), other(X))
    assert_same(fast.double()(X.double()), other.double()(X.double()))


def test_names_and_items_are_the_models():
    fast = accelerate(model := block())
    for listing in "named_parameters", "named_buffers", "named_modules", "named_children":
        assert dict(getattr(fast, listing)()).keys() == dict(getattr(model, listing)()).keys()
    assert len(fast) == 5 and list(fast) == list(fast.children()) and fast[1] in fast
    assert_same(fast[:2](X), model[:2](X))
    for module in fast, model:
        module[-1] = nn.Tanh().eval()
        del module[1]
    assert_same(fast(X), model(X))
    single = accelerate(conv().eval())
    assert single and dict(single.named_parameters()).keys() == {"weight", "bias"}
    with pytest.raises(TypeError, match="Conv2d"):
        len(single)


@pytest.mark.parametrize("make", [block, lambda: conv().eval()])
def test_a_parent_saves_and_loads_it(make):
    parent, other = nn.Sequential(accelerate(make())).eval(), nn.Sequential(make()).eval()
    next(other.parameters()).data.neg_()
    assert parent.state_dict().keys() == other.state_dict().keys()
    parent.load_state_dict(other.state_dict())
    assert_same([parent(X), accelerate(parent)(X)], [other(X)] * 2)


def test_changes_inside_containers_take_effect():
    def forward(self, x):
        return self.a(x) * self._gains[0] * self.pair[0].sum() * self.table["inner"][0]

    model = ready(Net(forward, a=conv(), _gains=[1], pair=(torch.ones(1),), table={"inner": [1]}))
    for part in lambda m: m._gains, lambda m: m.pair[0], lambda m: m.table["inner"]:
        fast = accelerate(model)
        part(fast)[0] = part(model)[0] = 2
        assert_same(fast(X), model(X))


def test_stored_functions_run_the_copy():
    model = Net(lambda self, x: self.stage(x) + self.stages[0](x), a=conv())
    model.stage, model.stages = lambda x: model.a(x), [lambda x: model.a(x).relu()]
    fast, y = check(model, X), model(X)
    model.a.weight.zero_()
    assert_same(accelerate(fast)(X), y)


def test_copies_and_threads():
    fast = check(model := block(), X)
    torch.save(fast, file := io.BytesIO())
    for clone in (
        copy.deepcopy(fast),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        accelerate(fast),
    ):
        assert repr(clone) == repr(fast)
        with ThreadPoolExecutor(3) as threads:
            assert_same(list(threads.map(clone, [X, -X, X[:1]])), [model(X), model(-X), model(X[:1])])
    with torch.inference_mode():
        assert_same(accelerate(block())(X.clone()).shape, X.shape)


def test_a_copy_made_in_inference_mode_notices_changes():
    fast = accelerate(model := block())
    with torch.inference_mode():
        clone = copy.deepcopy(fast)
        clone.get_submodule("0").weight.neg_(), model[0].weight.neg_()
        assert_same(clone(X), model(X))


@pytest.mark.parametrize("shared", [False, True])
def test_threads_are_shared_or_take_turns(shared, monkeypatch):
    if not shared:
        for module in "_steps", "_threads":
            monkeypatch.setattr(f"fastconv.torch.{module}.team", lambda: 0)
    model = nn.Sequential(conv(), nn.Hardswish(), conv(), nn.GroupNorm(2, 4), conv())
    fast = check(model, x := torch.randn(1, 4, 150, 170))
    alone = fast(x)
    torch.set_num_threads(3)
    assert torch.equal(fast(x), alone) and torch.get_num_threads() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_only_the_models_calls_borrow_torchs_threads():
    run_python("""
import os, torch, fastconv as fc, fastconv.torch
torch.set_num_threads(2), fc.set_num_threads(2)
model, x = torch.nn.Conv2d(16, 16, 3).eval(), torch.randn(2, 16, 150, 170).relu()
fast = fastconv.torch.accelerate(model)
before = set(os.listdir("/proc/self/task"))
fast(x)
assert set(os.listdir("/proc/self/task")) <= before
fc.conv2d(x, model.weight)
assert set(os.listdir("/proc/self/task")) - before
""")


def test_training_and_gradients_are_refused():
    model, needy = block(), X.clone().requires_grad_()
    fast = accelerate(model)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        fast(needy)
    with torch.no_grad():
        assert_same(fast(needy), model(X))
    with pytest.raises(RuntimeError, match="inference only"):
        fast.train()
    model[1].train()
    with pytest.raises(ValueError, match=r"model\.1 is in training mode"):
        accelerate(model)
    with pytest.raises(TypeError, match="Module"):
        accelerate(torch.relu)


def test_other_types_and_devices_are_left_to_torch():
    fast = accelerate(model := block())
    for x in X.half(), X.double(), X[:, :3]:
        with pytest.raises(RuntimeError):
            fast(x)
    with torch.autocast("cpu"):
        assert torch.equal(fast(X), model(X))
    assert torch.equal(fast.half()(X.half()), model.half()(X.half()))
    assert "fastconv" not in repr(fast) and "0: Conv2d, left to torch" in repr(fast)
    assert fast.to("meta")(X.half().to("meta")).is_meta


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript():
    model = nn.Sequential(torch.jit.script(block()), conv()).eval()
    assert_same(accelerate(model)(X), model(X))
    assert_same(torch.jit.trace(accelerate(model := block()), X, check_trace=False)(-X), model(-X))


def test_the_core_does_not_import_torch():
    run_python("import sys, fastconv; assert 'torch' not in sys.modules")
