"""A PyTorch module is taken as it is, read from what it does, and left as it was."""

import io
from copy import deepcopy

import cloudpickle
import numpy as np
import onnxruntime
import pytest
from checks import X, Y, check_kept, check_plans, explain
from joblib import parallel_config
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from acbfi import make_challengers

torch, skorch = pytest.importorskip("torch"), pytest.importorskip("skorch")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """It scales its own input, and its children are in another order than `forward` uses them."""

    def __init__(self, middle=lambda net, h: F.relu(h), last=torch.sigmoid, classes=1):
        super().__init__()
        torch.manual_seed(0)
        self.out, self.unused, self.inner = nn.Linear(6, classes), nn.Linear(6, 6), nn.Linear(6, 6)
        self.first, self.norm, self.drop = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.register_buffer("mean", torch.tensor(X.mean().to_numpy(), dtype=torch.float32))
        self.spread, self.middle, self.last = torch.tensor([12.0, 1, 15]), middle, last

    def logits(self, x):
        return self.out(self.middle(self, self.drop(self.norm(self.first((x - self.mean) / self.spread)))))

    def forward(self, x):
        return self.last(self.logits(x.view(len(x), -1))).squeeze()


def trained(net, steps=25):
    optimiser, target = torch.optim.Adam(net.parameters(), 0.05), torch.tensor(Y.to_numpy())
    for _ in range(steps):
        optimiser.zero_grad()
        logits = net.logits(torch.tensor(X.to_numpy("float32")))
        F.cross_entropy(logits if logits.shape[1] > 1 else F.pad(logits, (1, 0)), target).backward()
        optimiser.step()
    return net


def above(module, level, column=-1):
    judge = deepcopy(module).eval()
    return lambda rows: (
        judge(torch.tensor(rows.to_numpy("float32"))).detach().reshape(len(rows), -1)[:, column].double()
        >= level
    )


READ = {
    "skip": lambda net, h: F.leaky_relu(net.inner(F.relu(h)), 0.1, inplace=True) + h,
    "twice": lambda net, h: net.inner(net.inner(h).tanh()).clamp(min=-1),
    "swish": lambda net, h: h * torch.sigmoid(h),
    "slices": lambda net, h: torch.cat([F.elu(h[:, 3:]), 2 - h[:, :3].abs()], dim=-1),
    "no activation": lambda net, h: net.inner(h),
}


@pytest.mark.parametrize("name", READ)
def test_the_graph_is_read(name):
    net = trained(Net(READ[name]))
    check_plans(explain(net, desired=1, threshold=0.8), above(net, 0.8))


def overwriting(net, h):
    h[:, :2].mul_(-1)
    return h


UNREAD = {
    "branches on its input": lambda net, h: h.relu() if h.abs().max() < 1e9 else h,
    "couldn't be traced": lambda net, h: h + torch.tensor(h.detach().numpy()).relu(),
    "layer_norm": lambda net, h: F.layer_norm(h, (6,)),
    "multiplies columns": lambda net, h: h * h.tanh(),
    "overwrites": overwriting,
    "whole numbers": lambda net, h: h + h.long(),
}


@pytest.mark.parametrize("why", UNREAD)
def test_anything_else_gets_the_general_search(why, capfd):
    net = trained(Net(UNREAD[why]))
    explainer = explain(net, desired=1, threshold=0.8)
    check_plans(explainer, above(net, 0.8), search="general", people=1)
    assert why in repr(explainer) and capfd.readouterr() == ("", "")


def test_a_row_that_depends_on_others_or_on_chance_is_not_read():
    for middle, why in [
        (lambda net, h: F.dropout(h, 1e-9), "dropout stays on"),
        (lambda net, h: h + 1e-9 * torch.rand(6), "random numbers"),
        (lambda net, h: h + 1e-9 * h.softmax(0), "across the rows"),
    ]:
        assert why in repr(explain(Net(middle), desired=1))


def test_a_hook_counts_even_where_no_row_shows_it():
    net = trained(Net())
    net.out.register_forward_hook(lambda layer, inputs, output: output - 9 * F.relu(output - 60))
    copy = explain(net, desired=1)._problem.copies[0]
    assert copy.judge(np.array([[60.0, 0, 30], [1e4, 0, 30]])).met.tolist() == [True, False]


def test_the_module_is_left_as_it_was_and_an_edit_is_noticed(tmp_path):
    net = nn.Sequential(
        nn.BatchNorm1d(3), nn.Linear(3, 5), nn.ReLU(), nn.Dropout(), nn.Linear(5, 1), nn.Sigmoid()
    )
    net.logits = net[:-1].forward
    trained(net)[1].eval()
    del net.logits
    net.zero_grad()
    before, modes = deepcopy(net.state_dict()), [each.training for each in net.modules()]
    explainer = explain(net, desired=1, threshold=0.7)
    plans = check_kept(explainer, check_plans(explainer, above(net, 0.7)), tmp_path)
    assert [each.training for each in net.modules()] == modes and all(
        p.grad is None for p in net.parameters()
    )
    assert all(torch.equal(before[name], value) for name, value in net.state_dict().items())
    assert (
        not explainer.verify(plans).model_changed.any()
        and not explain(net.eval(), desired=1).verify(plans).model_changed.any()
    )

    net[4].bias.data -= 0.5
    check_plans(explainer, above(net, 0.7), people=1)
    assert explainer.verify(plans).model_changed.all()
    with pytest.raises(TypeError, match="Fit your own variants"):
        make_challengers(make_pipeline(StandardScaler().fit(X), net), X, Y)


def test_a_subclass_goes_to_a_worker_process_and_is_watched():
    net = trained(Net())
    explainer = explain(net, desired=1)
    plans = explainer.prescribe_many(X[:4])
    with parallel_config(backend="loky", n_jobs=2):
        assert list(explainer.prescribe_many(X[:4], chunk_size=2)) == list(plans)
    net.spread[0] = 20
    check_plans(explainer, above(net, 0.5), people=1)
    assert explainer.verify(plans).model_changed.all()


def test_logits_are_not_guessed_at():
    one, two = trained(Net(last=lambda z: z)), trained(Net(last=lambda z: z, classes=2))
    timid = nn.Linear(3, 1)  # its logits all lie between 0 and 1
    nn.init.constant_(timid.weight, 0.001), nn.init.constant_(timid.bias, 0.4)
    for net in one, timid:
        with pytest.raises(ValueError, match=r"desired=\(low, high\).*Sigmoid"):
            explain(net, desired=1)
    with pytest.raises(ValueError, match=r"Softmax\(dim=1\)"):
        explain(two, desired=1, threshold=0.8)
    check_plans(explain(one, desired=(2, None)), above(one, 2), people=1)
    shares = nn.Sequential(two, nn.Softmax(dim=-1))
    check_plans(explain(two, desired=1), above(shares, 0.5), people=1)
    second = trained(Net(last=lambda z: z.log_softmax(1).exp()[:, 1], classes=2))
    check_plans(explain(second, desired=(0.8, None)), above(second, 0.8), people=1)


def test_mistakes():
    for net, background, match in [
        (Net(), X.assign(job="cook"), "only numbers, which 'job'"),
        (Net(), X.assign(y=Y), "one tensor with 4 columns"),
        (Net(classes=2), X, "don't add up to 1.*only the column"),
        (nn.LSTM(3, 2), X, "gives 2 results.*picks one"),
        (nn.LazyLinear(1), X, "not fitted"),
        (nn.Bilinear(3, 3, 1), X, "wrap it in a function"),
    ]:
        with pytest.raises(ValueError, match=match):
            explain(net, background, desired=1)
    assert "less than single precision" in repr(explain(nn.Linear(3, 2).bfloat16(), desired=1))


@pytest.mark.parametrize("labelled", [False, True])
def test_a_module_with_its_own_methods_is_left_as_it_was(labelled):
    class Own(Net):
        classes_ = [0, 1] * labelled

        def predict_proba(self, rows):
            return self.logits(torch.tensor(rows.to_numpy("float32"))).softmax(1).detach().numpy()

        def predict(self, rows):
            return self.predict_proba(rows).argmax(axis=1)

    net = trained(Own(classes=2))
    before, judge = net.norm.running_mean.clone(), deepcopy(net).eval()
    explainer = cloudpickle.loads(cloudpickle.dumps(explain(net, desired=1)))
    check_plans(explainer, lambda rows: judge.predict(rows) == 1, search="general", people=1)
    for each in net, explainer.model:
        assert each.training and torch.equal(before, each.norm.running_mean)


def test_a_background_with_gaps():
    net, gappy = trained(Net()), X.assign(age=X.age.where(X.index % 9 < 8))
    explainer = explain(net, gappy, desired=1)
    assert (
        "Search: exact" in repr(explainer) and explainer.prescribe_many(gappy[7:9])[1].status == "invalid_row"
    )


def test_skorch(tmp_path):
    layers = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Dropout(0.1), nn.Linear(5, 2), nn.Softmax(dim=1))
    options = {"max_epochs": 20, "lr": 0.5, "verbose": 0, "train_split": None}
    stop = ("stop", skorch.callbacks.EarlyStopping("train_loss"))
    model = make_pipeline(StandardScaler(), skorch.NeuralNetClassifier(layers, callbacks=[stop], **options))
    model.fit(single := X.astype("float32"), Y)
    explainer = explain(model, desired=1)
    plans = explainer.prescribe_many(X[:5])
    assert layers.training
    check_plans(explainer, lambda rows: model.predict(rows.astype("float32")) == 1)
    check_kept(explainer, plans, tmp_path)

    first, again = (
        make_challengers(model.set_params(neuralnetclassifier__lr=0), single, Y, n=2) for _ in "ab"
    )
    scores = [each.predict_proba(single) for each in (*first, *again, model)]
    assert np.array_equal(scores[0], scores[2]) and not np.allclose(scores[0], scores[1])
    assert not np.allclose(scores[0], scores[4], atol=0.1)  # they don't start from the model's weights
    model[-1].set_params(lr=0.5).partial_fit(model[0].transform(single), 1 - Y, epochs=1)
    assert explainer.verify(plans).model_changed.all()


def test_skorch_with_an_argument_for_each_column():
    class ByName(nn.Linear):
        def forward(self, pay, debt, age):
            return super().forward(torch.cat([pay / 10, debt, age / 50], 1).float())

    net = skorch.NeuralNetBinaryClassifier(ByName(3, 1), lr=0.5, verbose=0, train_split=None)
    net.fit(X, Y.to_numpy("float32"))
    check_plans(explain(net, desired=1), lambda rows: net.predict(rows) == 1, search="general", people=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "fixed"), [("skip", True), ("swish", False), ("slices", False), ("twice", True)]
)
def test_an_export_to_onnx(name, fixed):
    net, file = trained(Net(READ[name])).eval(), io.BytesIO()
    net.forward = lambda x: net.logits(x.view(x.size(0), -1)).sigmoid()
    axes = None if fixed else {"x": {0: "rows"}}
    torch.onnx.export(net, torch.zeros(1, 3), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())

    def meets(rows):
        return [session.run(None, {"x": row[None]})[0].item() >= 0.8 for row in rows.to_numpy("float32")]

    check_plans(explain(session, desired=1, threshold=0.8), meets, people=2)
