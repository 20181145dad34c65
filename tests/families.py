"""A small quick model of each family that has proofs.

Each entry of `FAMILIES` takes `(rng, X, y, text_columns)`, where `y` is continuous, and gives a fitted model, the goal
as keyword arguments for `Explainer`, and a function that says which rows meet that goal according to the model itself.
"""

import warnings
from copy import deepcopy

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xgboost
from catboost import CatBoostClassifier, CatBoostRegressor
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from optbinning import BinningProcess, Scorecard
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sksurv.ensemble import ComponentwiseGradientBoostingSurvivalAnalysis, GradientBoostingSurvivalAnalysis
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.util import Surv

FAMILIES = {}


def family(make):
    def quietly(rng, X, y, text_columns):
        with warnings.catch_warnings(action="ignore"):
            return make(rng, X, y, list(text_columns))

    FAMILIES[make.__name__] = quietly


def pick(rng, *options):
    return options[rng.integers(len(options))]


def classes_of(y, count):
    return pd.qcut(pd.Series(y), count, labels=False).to_numpy()


def prepared(final, text):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((OneHotEncoder(), text), remainder=numbers, sparse_threshold=0)
    return make_pipeline(steps if text else numbers, final)


def class_goal(rng, model, X, count, predict=None, probabilities=None):
    """A label or a set of them, perhaps with a threshold that some row's probability is exactly on."""
    if predict is None:
        predict, probabilities = model.predict, getattr(model, "predict_proba", None)
    labels = sorted(rng.choice(count, rng.integers(1, count), replace=False).tolist())
    goal = {"desired": set(labels) if labels[1:] else labels[0]}
    if probabilities is None or rng.random() < 0.5:
        return model, goal, lambda rows: np.isin(np.ravel(predict(rows)), labels)

    def share(rows):
        return np.asarray(probabilities(rows), float)[:, labels].sum(axis=1)

    threshold = float(np.clip(np.quantile(share(X), 0.7, method="lower"), 0.05, 1))
    # Some models round differently in a batch, so only values that are shared by many rows are used as they are.
    if (share(X) == threshold).sum() < 8 or len(np.unique(share(X))) > len(X) / 4:
        threshold = min(round(threshold, 3) + 1e-4 * np.pi, 0.99)
    return model, goal | {"threshold": threshold}, lambda rows: share(rows) >= threshold


def number_goal(rng, model, X, predict=None, lower_by=0.1):
    predict = predict or model.predict
    low, high = (float(end) + 1e-4 for end in np.quantile(predict(X), [0.6, 0.85]))
    ends = pick(rng, (low, np.inf), (-np.inf, low - lower_by), (low, high))
    return (
        model,
        {"desired": ends},
        lambda rows: pd.Series(predict(rows), dtype=float).between(*ends).to_numpy(),
    )


def classify(rng, model, X, y, count=None):
    count = count or pick(rng, 2, 3)
    return class_goal(rng, model.fit(X, classes_of(y, count)), X, count)


def either(rng, classifier, regressor, X, y):
    return number_goal(rng, regressor.fit(X, y), X) if rng.random() < 0.3 else classify(rng, classifier, X, y)


def forest(size=4):
    return ensemble.RandomForestClassifier(size, max_depth=5, random_state=0)


def boosted():
    return xgboost.XGBClassifier(n_estimators=6, max_depth=3, n_jobs=1)


def light(**options):
    return lightgbm.LGBMClassifier(n_estimators=6, num_leaves=6, n_jobs=1, verbose=-1, **options)


def logistic():
    return linear_model.LogisticRegression()


def member(rng):
    return pick(rng, forest(), boosted(), logistic(), light())


@family
def forest_of_classes(rng, X, y, text):
    """Pure leaves in few trees, so that classes often tie."""
    kind = pick(rng, ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
    return classify(rng, prepared(kind(4, random_state=0), text), X, y, pick(rng, 3, 4))


@family
def boosted_classes(rng, X, y, text):
    classic = ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0)
    binned = ensemble.HistGradientBoostingClassifier(max_iter=5, max_depth=3)
    final = pick(rng, boosted(), light(), light(objective="multiclassova"), classic, binned)
    return classify(rng, prepared(final, text), X, y, 3)


@family
def linear_classes(rng, X, y, text):
    stochastic = [
        linear_model.SGDClassifier(loss, alpha=0.05, random_state=0)
        for loss in ("log_loss", "modified_huber", "hinge")
    ]
    return classify(
        rng, prepared(pick(rng, logistic(), linear_model.RidgeClassifier(), *stochastic), text), X, y
    )


@family
def saturated_classes(rng, X, y, text):
    """Hardly regularised, so that on many rows every class's own share is zero."""
    final = linear_model.SGDClassifier(
        pick(rng, "modified_huber", "modified_huber", "log_loss"), random_state=0
    )
    return classify(rng, prepared(final, text), X, y, pick(rng, 3, 4))


@family
def polars_between_steps(rng, X, y, text):
    encoder = OneHotEncoder(sparse_output=False)
    steps = make_column_transformer((encoder, text), remainder=SimpleImputer())
    model = make_pipeline(steps, StandardScaler(), pick(rng, forest(), logistic(), boosted()))
    return classify(rng, model.set_output(transform="polars"), X, y)


@family
def calibrated(rng, X, y, text):
    method = pick(rng, "sigmoid", "isotonic", "temperature")
    return classify(
        rng,
        CalibratedClassifierCV(
            prepared(member(rng), text), method=method, cv=2, ensemble=pick(rng, True, False)
        ),
        X,
        y,
    )


@family
def isotonic_plateau(rng, X, y, text):
    frozen = FrozenEstimator(prepared(member(rng), text).fit(X[::2], classes_of(y, 2)[::2]))
    return classify(rng, CalibratedClassifierCV(frozen, method="isotonic"), X, y, 2)


@family
def own_cut_off(rng, X, y, text):
    inner = prepared(member(rng), text)
    fixed = FixedThresholdClassifier(inner, threshold=pick(rng, 0.25, 0.7), pos_label=pick(rng, 0, 1))
    return classify(rng, pick(rng, fixed, TunedThresholdClassifierCV(inner, cv=2, thresholds=7)), X, y, 2)


def two_regressors(text):
    trees = ensemble.RandomForestRegressor(3, max_depth=4, random_state=0)
    return [("trees", prepared(trees, text)), ("line", prepared(linear_model.Ridge(), text))]


@family
def voting(rng, X, y, text):
    members = [(name, prepared(member(rng), text)) for name in "ab"]
    classifier = ensemble.VotingClassifier(members, voting="soft", weights=pick(rng, None, [1, 3]))
    return either(rng, classifier, ensemble.VotingRegressor(two_regressors(text)), X, y)


@family
def bagging(rng, X, y, text):
    options = {"n_estimators": 3, "max_features": pick(rng, 0.8, 1.0), "random_state": 0}
    classifier = ensemble.BaggingClassifier(pick(rng, None, logistic()), **options)
    regressor = ensemble.BaggingRegressor(pick(rng, None, linear_model.Ridge()), **options)
    return either(rng, prepared(classifier, text), prepared(regressor, text), X, y)


@family
def stacking(rng, X, y, text):
    members = [("a", member(rng)), ("b", pick(rng, svm.LinearSVC(), logistic()))]
    classifier = ensemble.StackingClassifier(members, cv=2, passthrough=pick(rng, True, False))
    return either(
        rng, prepared(classifier, text), ensemble.StackingRegressor(two_regressors(text), cv=2), X, y
    )


@family
def scorecard(rng, X, y, text):
    binning = BinningProcess(list(X)[::-1], categorical_variables=text, max_n_prebins=5)
    card = Scorecard(binning, logistic()).fit(X, classes_of(y, 2), metric_missing="empirical")
    return class_goal(rng, card, X, 2)


@family
def statsmodels_formula(rng, X, y, text):
    formula = "target ~ " + " + ".join(X.columns[X.notna().all()])
    if rng.random() < 0.3:
        results = smf.glm(
            formula, X.assign(target=np.exp(y / 4)), family=sm.families.Gamma(sm.families.links.Log())
        ).fit()
        return number_goal(rng, results, X)
    data, links = X.assign(target=classes_of(y, 2)), sm.families.links
    binomial = sm.families.Binomial(pick(rng, links.Probit(), links.CLogLog()))
    results = pick(rng, smf.logit(formula, data), smf.glm(formula, data, family=binomial)).fit(disp=0)

    def probabilities(rows):
        return np.column_stack([1 - results.predict(rows), results.predict(rows)])

    return class_goal(rng, results, X, 2, lambda rows: probabilities(rows).argmax(axis=1), probabilities)


@family
def statsmodels_powers(rng, X, y, text):
    """The target hardly varies, so that the margin stays positive."""
    formula, links = "target ~ " + " + ".join(X.columns[X.notna().all()]), sm.families.links
    kind = pick(rng, sm.families.Gamma(), sm.families.Poisson(links.Sqrt()), sm.families.InverseGaussian())
    return number_goal(rng, smf.glm(formula, X.assign(target=50 + y / np.std(y)), family=kind).fit(), X)


@family
def native_booster(rng, X, y, text):
    """A Booster takes no text, so with text columns it is LightGBM's scikit-learn model behind an encoder."""
    if text:
        return classify(rng, prepared(light(), text), X, y)
    count = pick(rng, 2, 3)
    if rng.random() < 0.5:
        booster = light().fit(X, classes_of(y, count)).booster_
        output = booster.predict
    else:
        booster = boosted().fit(X, classes_of(y, count)).get_booster()

        def output(rows):
            return booster.predict(xgboost.DMatrix(rows))

    def probabilities(rows):
        return output(rows) if count > 2 else np.column_stack([1 - output(rows), output(rows)])

    if count == 2 and rng.random() < 0.3:
        return number_goal(rng, booster, X, output)
    return class_goal(rng, booster, X, count, lambda rows: probabilities(rows).argmax(axis=1), probabilities)


@family
def catboost(rng, X, y, text):
    # Combinations of categories are only made from 200 trees on, unless they are asked for.
    options = {
        "iterations": 12,
        "depth": 4,
        "learning_rate": 0.4,
        "max_ctr_complexity": 4,
        "cat_features": text,
    }
    options |= {
        "one_hot_max_size": pick(rng, 2, 3),
        "verbose": 0,
        "allow_writing_files": False,
        "thread_count": 1,
    }
    return either(rng, CatBoostClassifier(**options), CatBoostRegressor(**options), X, y)


@family
def explainable_boosting(rng, X, y, text):
    options = {
        "interactions": 2,
        "outer_bags": 1,
        "max_rounds": 15,
        "learning_rate": 0.2,
        "max_bins": 16,
        "n_jobs": 1,
    }
    options |= {"smoothing_rounds": 0, "interaction_smoothing_rounds": 0}
    return either(
        rng, ExplainableBoostingClassifier(**options), ExplainableBoostingRegressor(**options), X, y
    )


@family
def outlier_detector(rng, X, y, text):
    isolation = ensemble.IsolationForest(
        n_estimators=6, contamination=0.4, max_features=pick(rng, 0.8, 1.0), random_state=0
    )
    model = prepared(
        pick(rng, isolation, svm.OneClassSVM(), linear_model.SGDOneClassSVM(random_state=0)), text
    ).fit(X)
    return model, {"desired": 1}, lambda rows: model.predict(rows) == 1


@family
def network(rng, X, y, text):
    options = {
        "hidden_layer_sizes": pick(rng, (5,), (5, 3)),
        "solver": "lbfgs",
        "max_iter": 25,
        "alpha": 1,
        "random_state": 0,
    }
    options["activation"] = pick(rng, "relu", "tanh", "logistic", "identity")
    classifier, regressor = neural_network.MLPClassifier(**options), neural_network.MLPRegressor(**options)
    return either(rng, prepared(classifier, text), prepared(regressor, text), X, y)


@family
def voting_vectors(rng, X, y, text):
    """With more classes, the label that wins the votes needn't have the highest decision."""
    return classify(rng, prepared(svm.SVC(kernel=pick(rng, "rbf", "linear")), text), X, y, pick(rng, 3, 4))


@family
def support_vectors(rng, X, y, text):
    classifier = pick(
        rng,
        svm.SVC(),
        svm.SVC(break_ties=True),
        svm.SVC(kernel="linear"),
        CalibratedClassifierCV(svm.SVC(), cv=2, ensemble=False),
    )
    return either(rng, prepared(classifier, text), prepared(svm.SVR(), text), X, y)


@family
def adaboost(rng, X, y, text):
    trees = tree.DecisionTreeClassifier(max_depth=pick(rng, 1, 3))
    return classify(
        rng, prepared(ensemble.AdaBoostClassifier(trees, n_estimators=8, random_state=0), text), X, y
    )


@family
def one_against_the_rest(rng, X, y, text):
    return classify(rng, prepared(OneVsRestClassifier(pick(rng, member(rng), svm.LinearSVC())), text), X, y)


def follow_up(rng, y):
    """Times to an event, which a high `y` brings sooner, and whether it came within 12."""
    times = rng.exponential(8 * np.exp(-np.asarray(y - y.mean()) / y.std())).round(1) + 0.1
    return np.minimum(times, 12), times < 12


def chance_goal(rng, model, X, survival):
    """`survival` gives each row's chance of reaching a time."""
    horizon = pick(rng, 3, 5.05, 12)
    model, goal, meets = number_goal(
        rng, model, X, lambda rows: 1 - np.asarray(survival(rows, horizon)), 0.01
    )
    return model, goal | {"horizon": horizon}, meets


@family
def scikit_survival(rng, X, y, text):
    final = pick(
        rng,
        CoxPHSurvivalAnalysis(alpha=1),
        CoxnetSurvivalAnalysis(alphas=[0.1, 0.02], fit_baseline_model=True),
        ComponentwiseGradientBoostingSurvivalAnalysis(n_estimators=20, learning_rate=0.5),
        *(
            GradientBoostingSurvivalAnalysis(
                n_estimators=6, learning_rate=1, dropout_rate=rate, random_state=0
            )
            for rate in (0, 0.3)
        ),
    )
    times, events = follow_up(rng, y)
    model = prepared(final, text).fit(X, Surv.from_arrays(events, times))

    def survival(rows, horizon):
        """As its survival function has it, without making a curve for each row."""
        first, risks = (
            model.predict_survival_function(X[:1])[0],
            np.exp(model.predict(rows) - model.predict(X[:1])),
        )
        return first(horizon) ** risks

    return chance_goal(rng, model, X, survival)


@family
def lifelines_cox(rng, X, y, text):
    lifelines = pytest.importorskip("lifelines")
    times, events = follow_up(rng, y)
    strata = pick(rng, None, text[:1] or ["flag"])
    whole = [name for name in X.columns[X.notna().all()] if name not in (strata or ())]
    formula = " + ".join("np.sqrt(a + 1)" if name == "a" and rng.random() < 0.5 else name for name in whole)
    pair = pick(rng, [], ["c", "flag"], ["a", "c"])
    formula += " + " + ":".join(pair) if pair and set(pair) <= {*whole, *(strata or ())} else ""
    baseline = pick(rng, {}, {}, {"baseline_estimation_method": "piecewise", "breakpoints": [4]})
    model = lifelines.CoxPHFitter(penalizer=0.05, **({} if strata else baseline))
    model.fit(X[whole + (strata or [])].assign(T=times, E=events), "T", "E", formula=formula, strata=strata)

    def survival(rows, horizon):
        rows = rows.reset_index(drop=True)
        return model.predict_survival_function(rows, times=[horizon]).iloc[0].sort_index()

    return chance_goal(rng, model, X, survival)


def hidden_layers(rng, width):
    """Two layers of six units, with whatever may stand between them."""
    from torch import nn

    def activation():
        piecewise = nn.ReLU(True), nn.LeakyReLU(0.2), nn.PReLU(6, init=-0.5), nn.ReLU6(), nn.Hardtanh()
        curved = nn.Tanh(), nn.ELU(), nn.SELU(), nn.CELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU()
        return pick(rng, *piecewise, *curved, nn.Softplus(2), nn.Sigmoid())

    extra = pick(rng, nn.BatchNorm1d(6), nn.Dropout(), nn.Identity())
    return [nn.Linear(width, 6), extra, activation(), nn.Linear(6, 6), activation()]


def trained(module, Z, target, loss):
    import torch

    optimiser = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(20):
        optimiser.zero_grad()
        loss(module(Z), target).backward()
        optimiser.step()
    return module


@family
def pytorch(rng, X, y, text):
    torch = pytest.importorskip("torch")
    torch.manual_seed(rng.integers(1000))
    nn, steps = torch.nn, prepared(None, text)[0].fit(X)
    dtype, count = pick(rng, torch.float32, torch.float32, torch.float64), pick(rng, 0, 1, 2, 3)
    Z = torch.tensor(steps.transform(X), dtype=dtype)
    body = nn.Sequential(*hidden_layers(rng, Z.shape[1]), nn.Linear(6, max(count, 1))).to(dtype)
    if count < 2:
        target = torch.tensor(classes_of(y, 2) if count else np.array(y / y.std()), dtype=dtype)[:, None]
        trained(body, Z, target, nn.BCEWithLogitsLoss() if count else nn.MSELoss())
    else:
        trained(body, Z, torch.tensor(classes_of(y, count)), nn.CrossEntropyLoss())
    last = [nn.Identity(), nn.Sigmoid(), pick(rng, nn.Softmax(1), nn.LogSoftmax(1), nn.Identity())][
        min(count, 2)
    ]
    module = nn.Sequential(body, last)  # left in training mode
    model, judge = make_pipeline(steps, module), deepcopy(module).eval()

    def output(rows):
        return judge(torch.tensor(steps.transform(rows), dtype=dtype)).detach().numpy()

    def scores(rows):
        columns = np.exp(output(rows)) if isinstance(last, nn.LogSoftmax) else output(rows)
        return columns if count > 1 else np.hstack([1 - columns, columns])

    if not count:
        return number_goal(rng, model, X, lambda rows: output(rows)[:, 0])
    probabilities = None if isinstance(last, nn.Identity) else scores
    return class_goal(rng, model, X, max(count, 2), lambda rows: scores(rows).argmax(axis=1), probabilities)


@family
def skorch_net(rng, X, y, text):
    torch, skorch = pytest.importorskip("torch"), pytest.importorskip("skorch")
    torch.manual_seed(rng.integers(1000))
    nn, steps = torch.nn, prepared(None, text)[0].fit(X)
    count, options = pick(rng, 0, 1, 2, 3), {"max_epochs": 15, "lr": 0.05, "train_split": None, "verbose": 0}
    options |= {"optimizer": torch.optim.Adam, "batch_size": -1}
    Z = steps.transform(X).astype("float32")
    module = nn.Sequential(*hidden_layers(rng, Z.shape[1]), nn.Linear(6, max(count, 1)))
    if count == 0:
        net = skorch.NeuralNetRegressor(module, **options).fit(Z, np.float32(y / y.std())[:, None])
    elif count == 1:
        net = skorch.NeuralNetBinaryClassifier(module, threshold=pick(rng, 0.5, 0.3), **options)
        net.fit(Z, np.float32(classes_of(y, 2)))
    else:
        net = skorch.NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, **options)
        net.fit(Z, classes_of(y, count))
    model = make_pipeline(steps, net)

    def ask(method):
        return lambda rows: method(steps.transform(rows).astype("float32"))

    if not count:
        return number_goal(rng, model, X, lambda rows: ask(net.predict)(rows)[:, 0])
    return class_goal(rng, model, X, max(count, 2), ask(net.predict), ask(net.predict_proba))


@family
def onnx_export(rng, X, y, text):
    """A whole Pipeline, with an input for each column, in float32."""
    count = pick(rng, 0, 2, 2, 3)
    options = {"hidden_layer_sizes": (5, 3), "solver": "lbfgs", "max_iter": 25, "alpha": 1, "random_state": 0}
    if count:
        boosting = ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0)
        final = pick(rng, forest(), boosting, logistic(), neural_network.MLPClassifier(**options))
    else:
        boosting = ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0)
        final = pick(rng, boosting, linear_model.Ridge(), neural_network.MLPRegressor(**options))
    numbers = make_pipeline(SimpleImputer(), pick(rng, StandardScaler(), MinMaxScaler()))
    parts = [(numbers, [name for name in X if name not in text])] + [(OneHotEncoder(), text)] * bool(text)
    pipeline = make_pipeline(make_column_transformer(*parts, sparse_threshold=0), final)
    pipeline.fit(X, classes_of(y, count) if count else y)
    types = [(name, (StringTensorType if name in text else FloatTensorType)([None, 1])) for name in X]
    zipped = count and pick(rng, True, False)
    proto = convert_sklearn(pipeline, initial_types=types, options={"zipmap": zipped} if count else None)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    model = pick(rng, proto, session)

    def run(rows):
        return session.run(None, {n: rows[[n]].to_numpy(object if n in text else "float32") for n in X})

    if not count:
        return number_goal(rng, model, X, lambda rows: run(rows)[0][:, 0])
    return class_goal(
        rng, model, X, count, lambda rows: run(rows)[0], lambda rows: pd.DataFrame(run(rows)[1])
    )


import term_families  # noqa: E402, F401  (it adds its own)
