"""ONNX models are scored by onnxruntime, and the usual exports are proved."""

import pickle
import sys

import lightgbm
import numpy as np
import onnx
import onnxmltools
import onnxruntime
import pandas as pd
import pytest
import xgboost
from catboost import CatBoostClassifier
from checks import SIGNAL, X, Y, check_kept, check_plans, explain
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler

from acbfi import Domain, Explainer, make_challengers

MATRIX, GRADES = X.to_numpy("float32"), pd.qcut(SIGNAL, 3, labels=False).to_numpy()
TYPES = [("x", FloatTensorType([None, 3]))]


def scikit_learn(model, y=Y, matrix=MATRIX):
    options = {"zipmap": False} if matrix.dtype == float else None  # a ZipMap takes only float32
    return to_onnx(make_pipeline(RobustScaler(), model).fit(matrix, y), matrix[:1], options=options)


def light(model, y, **options):
    return onnxmltools.convert_lightgbm(model.fit(MATRIX, y, **options), initial_types=TYPES)


def boosted(model, y):
    return onnxmltools.convert_xgboost(model.fit(MATRIX, y), initial_types=TYPES)


def catboost(folder, y):
    model = CatBoostClassifier(8, depth=3, learning_rate=0.5, verbose=0, allow_writing_files=False)
    model.fit(MATRIX, y).save_model(folder / "cat.onnx", format="onnx")
    return onnx.load(folder / "cat.onnx")


LIGHT = {"n_estimators": 8, "num_leaves": 6, "learning_rate": 0.4, "verbose": -1, "n_jobs": 1}
MLP = {"hidden_layer_sizes": (5,), "solver": "lbfgs", "max_iter": 30, "random_state": 0}
WORDS = np.array(["no", "yes"])[Y]
EXPORTS = {
    "tree": (lambda _: scikit_learn(tree.DecisionTreeClassifier(random_state=0), WORDS), "yes"),
    "tied forest": (lambda _: scikit_learn(ensemble.RandomForestClassifier(10, random_state=0)), 1),
    "forest of grades": (lambda _: scikit_learn(ensemble.ExtraTreesClassifier(4, random_state=0), GRADES), 2),
    "histogram": (lambda _: scikit_learn(ensemble.HistGradientBoostingClassifier(max_iter=8)), 1),
    "forest regressor": (
        lambda _: scikit_learn(ensemble.RandomForestRegressor(3, random_state=0), SIGNAL),
        (1, None),
    ),
    "xgboost": (lambda _: boosted(xgboost.XGBClassifier(n_estimators=8, n_jobs=1), Y), 1),
    "xgboost grades": (lambda _: boosted(xgboost.XGBClassifier(n_estimators=4, n_jobs=1), GRADES), 2),
    "lightgbm": (lambda _: light(lightgbm.LGBMClassifier(**LIGHT), Y), 1),
    "categories": (
        lambda _: light(lightgbm.LGBMClassifier(**LIGHT, min_data_per_group=5), Y, categorical_feature=[0]),
        1,
    ),
    "poisson": (
        lambda _: light(lightgbm.LGBMRegressor(objective="poisson", **LIGHT), np.exp(SIGNAL)),
        (4, None),
    ),
    "catboost": (lambda folder: catboost(folder, Y), 1),
    "catboost grades": (lambda folder: catboost(folder, GRADES), 2),
    "no probabilities": (lambda _: to_onnx(svm.LinearSVC().fit(MATRIX, Y), MATRIX[:1]), 1),
    "logistic in double": (
        lambda _: scikit_learn(linear_model.LogisticRegression(), Y, X.to_numpy(float)),
        1,
    ),
    "grades in double": (
        lambda _: scikit_learn(linear_model.LogisticRegression(), GRADES, X.to_numpy(float)),
        2,
    ),
    "network": (lambda _: scikit_learn(neural_network.MLPClassifier(**MLP), WORDS), "yes"),
}


def asking(proto, desired):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (given,) = session.get_inputs()

    def meets(rows):
        matrix = rows.to_numpy("float32" if "float" in given.type else float)
        answers = np.ravel(session.run(None, {given.name: matrix})[0])
        return answers >= desired[0] if isinstance(desired, tuple) else answers == desired

    return meets


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTS)
def test_the_usual_exports(name, tmp_path):
    export, desired = EXPORTS[name]
    proto = export(tmp_path)
    check_plans(explain(proto, desired=desired), asking(proto, desired))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_split_behind_a_scaler_is_found_to_the_last_bit(dtype):
    pay = pd.DataFrame({"pay": np.random.default_rng(0).normal(3000, 700, 200)}).astype(dtype)
    model = make_pipeline(StandardScaler(), tree.DecisionTreeRegressor(max_depth=5)).fit(pay, pay.pay)
    session = onnxruntime.InferenceSession(to_onnx(model, pay.to_numpy("float32")[:1]).SerializeToString())
    (copy,) = Explainer(session, pay, Domain(mutable=["pay"]), desired=(3000, None))._problem.copies
    nodes = copy.inputs[0].nodes
    cuts = nodes["cut"][nodes["feature"] == 0].astype(dtype)
    sides = np.c_[np.r_[cuts, np.nextafter(cuts, np.array(np.inf, dtype))]]
    own = session.run(None, {"X": sides.astype("float32")})[0][:, 0]
    assert np.array_equal(copy.judge(sides.astype(float)).score, own) and len(set(own)) > 20


def test_inputs_by_name_and_numbers_that_are_categories():
    data = X.assign(**{"post code": np.resize([101, 402, 530], len(X))}).astype({"debt": "float32"})
    steps = make_column_transformer((OneHotEncoder(), ["post code"]), remainder="passthrough")
    model = make_pipeline(steps, linear_model.LogisticRegression()).fit(data, Y)
    proto = to_onnx(model, data[:1])
    turned = data[data.columns[::-1]]
    explainer = explain(proto, turned, desired=1)
    check_plans(explainer, lambda rows: model.predict(rows[data.columns]) == 1, turned)
    assert explainer.features.kind["post code"] == "category"
    with pytest.raises(ValueError, match="'age', which are no columns"):
        explain(proto, data.drop(columns="age"), desired=1)


def test_a_session_from_a_file(tmp_path, monkeypatch):
    first, second = (scikit_learn(linear_model.LogisticRegression(C=C)) for C in (1, 0.01))
    onnx.save(first, path := tmp_path / "model.onnx")
    session, overtaken = (onnxruntime.InferenceSession(path) for _ in "ab")
    explainer = explain(session, desired=1)
    plans = check_kept(explainer, check_plans(explainer, asking(first, 1)), tmp_path)
    with pytest.raises(TypeError, match="Fit your own variants"):
        make_challengers(session, X, Y)
    assert "Search: exact" in repr(explain(session, desired=1, challengers=[second]))

    onnx.save(second, path)
    assert explain(onnxruntime.InferenceSession(path), desired=1).verify(plans).model_changed.all()
    stale = explain(overtaken, desired=1)
    check_plans(stale, asking(first, 1), search="general", people=1)
    with pytest.raises(pickle.PicklingError, match="has changed or gone"):
        pickle.dumps(stale)

    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "takes the onnx package" in repr(explain(session, desired=1))


def test_an_edit_to_a_graph_is_noticed():
    proto = scikit_learn(linear_model.Ridge(), SIGNAL)
    explainer = explain(proto, desired=(1, None))
    plans = explainer.prescribe_many(X[:3])
    proto.CopyFrom(scikit_learn(linear_model.Ridge(), SIGNAL - 0.5))
    check_plans(explainer, asking(proto, (1, None)))
    assert explainer.verify(plans).model_changed.all()


def test_what_cannot_be_read_or_told():
    kernel = scikit_learn(svm.SVR(), SIGNAL)
    explainer = explain(kernel, desired=(1, None))
    check_plans(explainer, asking(kernel, (1, None)), search="general", people=1)
    assert "SVMRegressor operator" in repr(explainer)
    for proto, background, options, match in [
        (scikit_learn(linear_model.Ridge(), Y / 9 + 0.4), X, {}, r"desired=\(low, high\).*sigmoid"),
        (to_onnx(svm.LinearSVC().fit(MATRIX, Y), MATRIX[:1]), X, {"threshold": 0.7}, "needs predict_proba"),
        (kernel, X.assign(y=Y), {}, "takes 3 columns, but was handed 4"),
    ]:
        with pytest.raises(ValueError, match=match):
            explain(proto, background, desired=1, **options)


def test_an_outlier_detector():
    forest = ensemble.IsolationForest(n_estimators=2, max_samples=16, contamination=0.4, random_state=0).fit(
        MATRIX
    )
    proto = to_onnx(forest, MATRIX[:1], target_opset={"": 17, "ai.onnx.ml": 3})
    check_plans(explain(proto, desired=1), asking(proto, 1), search="general", people=1)
