"""The options of each library that change how a model predicts: which search they get, and that it is right."""

import pickle
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor, XGBRFClassifier

from acbfi import Domain, Explainer
from acbfi.models.compiled.margins import Margin

rng = np.random.default_rng(0)
N = 400
NUMBERS = pd.DataFrame(
    {
        "pay": rng.normal(50, 12, N).round(1),
        "debt": rng.normal(0, 3, N).round().astype(int),
        "rate": rng.uniform(0, 1, N).round(2) * (rng.random(N) > 0.2),
        "term": rng.choice([12, 36, 60], N),
        "owner": rng.choice([0.0, 1.0], N),
    }
)
JOB = pd.Series(rng.choice(["nurse", "clerk", "cook", "pilot", "umpire"], N, p=[0.4, 0.3, 0.2, 0.07, 0.03]))
MERIT = (
    (NUMBERS.pay - 50) / 12
    - NUMBERS.debt / 4
    + 1.5 * (NUMBERS.debt == 0)
    - 2 * (NUMBERS.rate == 0)
    - NUMBERS.rate
    + (NUMBERS.term == 36)
    + NUMBERS.owner
    + JOB.isin(["nurse", "pilot"])
    + rng.normal(0, 0.5, N)
)
LABELS, AMOUNTS = (MERIT.median() < MERIT).astype(int), np.exp(MERIT / 3)
GAPS = NUMBERS.assign(pay=NUMBERS.pay.mask((rng.random(N) < 0.2) & (LABELS == 1)))
TEXT, TEXT_GAPS = NUMBERS.assign(job=JOB), GAPS.assign(job=JOB.mask(rng.random(N) < 0.1))
NATIVE = TEXT_GAPS.astype({"job": "category", "term": "category"})
SINGLE = NUMBERS.astype(
    {"pay": "float32", "rate": "float32", "owner": "float32", "debt": "int8", "term": "int8"}
)
WATCHED = {"eval_set": [(NUMBERS[:40], LABELS[40:80])]}  # unrelated labels, so training stops early


def xgb(kind=XGBClassifier, **options):
    return kind(**{"n_estimators": 12, "max_depth": 4, "random_state": 0} | options)


def lgb(kind=LGBMClassifier, **options):
    return kind(
        **{"n_estimators": 12, "num_leaves": 12, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5}
        | options
    )


def small(name, **options):
    size = {"max_iter" if name.startswith("Hist") else "n_estimators": 12}
    return getattr(ensemble, name)(**size | {"max_depth": 4, "random_state": 0} | options)


def forest(**options):
    return small("RandomForestClassifier", **options)


def logit():
    return linear_model.LogisticRegression(max_iter=500)


def encoded(encoder, final, columns=("job",), rest=None, **options):
    prepare = make_column_transformer((encoder, list(columns)), remainder=rest or StandardScaler(), **options)
    return make_pipeline(prepare, final)


def usual(final):
    labels = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    return encoded(labels, final, rest=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()))


def squared_error(y, predicted):
    return predicted - y, np.ones(len(y))


def log_loss(y, margin):
    p = 1 / (1 + np.exp(-margin))
    return p - y, p * (1 - p)


class Stricter(ensemble.RandomForestClassifier):
    def predict(self, X):
        return (self.predict_proba(X)[:, 1] > 0.7).astype(int)


def case(model, X=NUMBERS, **fitting):
    return model, X, fitting


CATS = {"iterations": 12, "depth": 3, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
EXACT = {
    "xgb gaps": case(xgb(), GAPS),
    "xgb early stopping": case(xgb(early_stopping_rounds=3), verbose=False, **WATCHED),
    "xgb base_score": case(xgb(base_score=0.2, scale_pos_weight=3)),
    "xgb dart": case(xgb(booster="dart", rate_drop=0.3)),
    "xgb dart early stopping": case(
        xgb(booster="dart", rate_drop=0.3, early_stopping_rounds=3), verbose=0, **WATCHED
    ),
    "xgb forest": case(xgb(XGBRFClassifier)),
    "xgb parallel trees": case(
        xgb(num_parallel_tree=3, subsample=0.7, early_stopping_rounds=2), verbose=0, **WATCHED
    ),
    "xgb pruned": case(xgb(tree_method="exact", gamma=4, monotone_constraints={"pay": 1})),
    "xgb missing=0": case(xgb(missing=0)),
    "xgb missing=-2": case(xgb(missing=-2)),
    "xgb custom objective": case(xgb(objective=log_loss)),
    "xgb categories": case(xgb(enable_categorical=True, max_cat_to_onehot=4), NATIVE),
    "xgb categories, dart, early stopping": case(
        xgb(enable_categorical=True, booster="dart", early_stopping_rounds=3),
        NATIVE,
        eval_set=[(NATIVE[:40], LABELS[40:80])],
        verbose=False,
    ),
    "xgb codes as categories": case(xgb(enable_categorical=True, feature_types=[*"qqqcc"])),
    "xgb float32": case(make_pipeline(StandardScaler(), xgb()), SINGLE),
    "xgb sparse": case(encoded(OneHotEncoder(), xgb(), rest="passthrough", sparse_threshold=1), TEXT),
    "xgb sparse, scaled": case(
        encoded(OneHotEncoder(), xgb(), rest=preprocessing.RobustScaler(), sparse_threshold=1), TEXT
    ),
    **{
        f"xgb {objective}": case(xgb(XGBRegressor, objective=objective))
        for objective in (
            "reg:squarederror",
            "reg:absoluteerror",
            "reg:gamma",
            "reg:tweedie",
            "count:poisson",
        )
    },
    "xgb quantile": case(xgb(XGBRegressor, objective="reg:quantileerror", quantile_alpha=0.7)),
    "lgb gaps": case(lgb(class_weight={0: 1, 1: 3}), GAPS),
    "lgb early stopping": case(lgb(), callbacks=[early_stopping(3, verbose=False)], **WATCHED),
    "lgb zero_as_missing": case(lgb(zero_as_missing=True), GAPS),
    "lgb use_missing": case(lgb(use_missing=False), GAPS),
    "lgb neither missing": case(lgb(use_missing=False, zero_as_missing=True), GAPS),
    "lgb rf": case(lgb(boosting_type="rf", subsample=0.7, subsample_freq=1)),
    "lgb dart": case(lgb(boosting_type="dart", monotone_constraints=[1, 0, 0, 0, 0])),
    "lgb sigmoid": case(lgb(sigmoid=0.4)),
    "lgb cross_entropy": case(lgb(objective="cross_entropy")),
    "lgb categories": case(lgb(), NATIVE),
    "lgb numbers as categories": case(lgb(), categorical_feature=["term", "debt"]),
    "lgb sparse": case(encoded(OneHotEncoder(), lgb(), sparse_threshold=1), TEXT),
    "lgb float zeros": case(lgb(), NUMBERS.astype(float)),
    "lgb float32": case(lgb(), SINGLE),
    "lgb custom objective": case(lgb(LGBMRegressor, objective=squared_error)),
    **{
        f"lgb {loss}": case(lgb(LGBMRegressor, objective=loss))
        for loss in ("l1", "poisson", "tweedie", "quantile")
    },
    "forest gaps": case(forest(class_weight="balanced_subsample"), GAPS),
    "forest monotone": case(forest(monotonic_cst=[1, -1, 0, 0, 0])),
    "forest regressor": case(small("RandomForestRegressor", criterion="poisson")),
    "extra trees": case(small("ExtraTreesClassifier"), GAPS),
    "lone tree": case(tree.DecisionTreeClassifier(class_weight={0: 2, 1: 1}, ccp_alpha=0.005), GAPS),
    "lone regression tree": case(tree.ExtraTreeRegressor(max_depth=6, random_state=0)),
    "gb early stopping": case(
        small("GradientBoostingClassifier", n_estimators=99, n_iter_no_change=1, tol=0.05)
    ),
    "gb exponential": case(small("GradientBoostingClassifier", loss="exponential")),
    "gb init zero": case(small("GradientBoostingClassifier", init="zero")),
    "gb huber": case(small("GradientBoostingRegressor", loss="huber")),
    "hist gaps": case(small("HistGradientBoostingClassifier", early_stopping=True), GAPS),
    "hist categories": case(
        small("HistGradientBoostingClassifier", categorical_features="from_dtype"), NATIVE
    ),
    "hist numbers as categories": case(
        small("HistGradientBoostingClassifier", categorical_features=["term"])
    ),
    "hist poisson": case(small("HistGradientBoostingRegressor", loss="poisson")),
    "logistic": case(logit()),
    "logistic float32": case(make_pipeline(StandardScaler(), logit()), SINGLE),
    "logistic, imputed and one-hot": case(usual(logit()), TEXT_GAPS),
    "logistic, one-hot numbers": case(
        encoded(OneHotEncoder(handle_unknown="ignore"), logit(), ["owner", "term"])
    ),
    "ridge classifier": case(linear_model.RidgeClassifier()),
    "sgd": case(make_pipeline(StandardScaler(), linear_model.SGDClassifier(random_state=0))),
    "linear svc": case(svm.LinearSVC()),
    "lda": case(LinearDiscriminantAnalysis()),
    "least squares": case(linear_model.LinearRegression(fit_intercept=False)),
    "least squares, categories as numbers": case(
        linear_model.LinearRegression(), NUMBERS.astype({"term": "category"})
    ),
    "logistic on logs": case(encoded(preprocessing.FunctionTransformer(np.log1p), logit(), ["pay", "rate"])),
    "lasso": case(linear_model.Lasso(0.05)),
    "poisson glm": case(make_pipeline(StandardScaler(), linear_model.PoissonRegressor())),
    "tweedie glm": case(make_pipeline(StandardScaler(), linear_model.TweedieRegressor(power=0))),
    "imputed and one-hot": case(usual(xgb()), TEXT_GAPS),
    "imputed zeros": case(make_pipeline(SimpleImputer(missing_values=0, add_indicator=True), xgb())),
    "imputed zeros, logistic": case(make_pipeline(SimpleImputer(missing_values=0), logit())),
    "one-hot drop": case(encoded(OneHotEncoder(drop="first"), forest(), ["job", "term", "owner"]), TEXT),
    "one-hot infrequent": case(
        encoded(OneHotEncoder(min_frequency=40, handle_unknown="infrequent_if_exist"), xgb()), TEXT_GAPS
    ),
    "ordinal": case(
        encoded(OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), lgb()), TEXT_GAPS
    ),
    "target encoder": case(encoded(preprocessing.TargetEncoder(), xgb(), ["job", "term"]), TEXT),
    "pandas output": case(
        encoded(OneHotEncoder(sparse_output=False), lgb()).set_output(transform="pandas"), TEXT
    ),
    "categories passed through": case(
        encoded(StandardScaler(), lgb(), ["pay"], "passthrough").set_output(transform="pandas"), NATIVE
    ),
    "nested": case(
        make_pipeline(make_pipeline(StandardScaler(), "passthrough"), make_pipeline(SelectKBest(k=3), xgb()))
    ),
    "union": case(
        make_pipeline(make_union(preprocessing.MinMaxScaler(clip=True), preprocessing.Binarizer()), xgb())
    ),
    "power": case(make_pipeline(preprocessing.PowerTransformer(), xgb())),
    "quantiles": case(make_pipeline(preprocessing.QuantileTransformer(n_quantiles=50), lgb())),
    "bins": case(encoded(preprocessing.KBinsDiscretizer(strategy="uniform"), logit(), ["pay", "debt"])),
    "grid search": case(
        GridSearchCV(usual(forest()), {"randomforestclassifier__max_depth": [3]}, cv=2), TEXT
    ),
    "xgb hinge": case(xgb(objective="binary:hinge")),
    "modified huber": case(
        make_pipeline(StandardScaler(), linear_model.SGDClassifier("modified_huber", random_state=0))
    ),
    "calibrated": case(CalibratedClassifierCV(logit(), method="isotonic", cv=2)),
    "tuned threshold": case(TunedThresholdClassifierCV(logit(), scoring="f1", cv=2, thresholds=10)),
    "svc": case(make_pipeline(StandardScaler(), svm.SVC())),
    "catboost": case(CatBoostClassifier(**CATS), TEXT, cat_features=["job", "term"]),
    "catboost regressor": case(CatBoostRegressor(**CATS), GAPS),
    "xgb missing=12 at category splits": case(
        xgb(enable_categorical=True, feature_types=[*"qqqcc"], missing=12)
    ),
    "xgb logitraw": case(xgb(objective="binary:logitraw")),
    "catboost combinations": case(
        CatBoostClassifier(**CATS | {"iterations": 210, "depth": 4}),
        TEXT.astype({"owner": int}),
        cat_features=["job", "term", "owner"],
    ),
    "catboost poisson": case(CatBoostRegressor(**CATS, loss_function="Poisson")),
}
GENERAL = {
    "polynomial kernel": case(make_pipeline(StandardScaler(), svm.SVC(kernel="poly"))),
    "hard voting": case(ensemble.VotingClassifier([("a", logit()), ("b", forest()), ("c", xgb())])),
    "catboost depthwise": case(CatBoostClassifier(**CATS, grow_policy="Depthwise")),
    "gblinear": case(XGBClassifier(booster="gblinear", n_estimators=20)),
    "linear trees": case(lgb(linear_tree=True)),
    "reg_sqrt": case(lgb(LGBMRegressor, reg_sqrt=True)),
    "pred_early_stop": case(lgb(pred_early_stop=True, pred_early_stop_freq=1, pred_early_stop_margin=1)),
    "gb init": case(small("GradientBoostingClassifier", init=logit())),
    "subclass": case(Stricter(12, random_state=0)),
    "neighbours": case(make_pipeline(StandardScaler(), KNeighborsClassifier(4))),
    "labels only": case(OutputCodeClassifier(logit(), code_size=4, random_state=0)),
    "pca before trees": case(make_pipeline(StandardScaler(), PCA(3), forest())),
    "knn imputer": case(make_pipeline(KNNImputer(), logit()), GAPS),
    "log target": case(TransformedTargetRegressor(linear_model.Ridge(), func=np.log, inverse_func=np.exp)),
}


def fitted(model, X, fitting):
    """The fitted model, and what to ask of it."""
    final = model[-1] if hasattr(model, "steps") else model
    numeric = "Regressor" in type(final).__name__ or type(final).__name__ in ("Lasso", "LinearRegression")
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, AMOUNTS if numeric else LABELS, **fitting)
        return model, (float(np.median(model.predict(X))), None) if numeric else 1


def meets(model, desired, rows):
    predicted = np.ravel(model.predict(rows))
    return predicted >= desired[0] if isinstance(desired, tuple) else predicted == desired


def check_plans(explainer, desired, X, statuses, method="auto", given=lambda rows: rows):
    declined = X[~meets(explainer.model, desired, given(X))].head(4)
    plans = explainer.prescribe_many(declined, method)
    assert {plan.status for plan in plans} <= statuses, repr(explainer)
    after = pd.concat([plan.counterfactual for plan in plans if plan.success])
    assert meets(explainer.model, desired, given(after)).all()


def check_copy(explainer, X):
    """On shuffled cells, allowed values, zeros, gaps and both sides of splits, the copy is the model."""
    problem, rng = explainer._problem, np.random.default_rng(1)
    assert "Search: exact" in repr(explainer)
    (copy,), schema, rows = problem.copies, problem.schema, np.empty((3000, X.shape[1]))
    margins = [key for key in copy.inputs if isinstance(key, Margin)]
    for j, feature in enumerate(problem.features.each):
        pools = [problem.sample[:, j], feature.grid]
        nodes = np.concatenate([margin.nodes for margin in margins])
        cuts = nodes["cut"][(nodes["feature"] == j) & (np.abs(nodes["cut"]) < 1e6)]
        if all(coverage.mappings[j].smooth for coverage in copy.coverages) and len(cuts):
            near = feature.column.nearest
            pools += [near(cuts), near(np.nextafter(cuts, np.inf)), near(cuts + feature.column.whole), [0]]
        rows[:, j] = rng.permutation(np.concatenate([rng.choice(pool, len(rows)) for pool in pools]))[
            : len(rows)
        ]
    for batch in (rows, np.where(rng.random(rows.shape) < 0.1, np.nan, rows)):
        known = copy.knows(schema, batch)
        assert known.mean() > 0.3
        try:
            scores, _ = problem.models[0].scores(schema.frame(batch[known]))
        except ValueError:
            assert batch is not rows  # the model takes no gaps
            continue
        assert copy.agrees(batch[known], scores).all()
        assert np.allclose(copy.judge(batch[known]).score, scores, atol=1e-5, rtol=1e-5)
    assert all(margin.tolerance < 1e-3 for margin in margins)


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    (model, desired), X = fitted(*EXACT[name]), EXACT[name][1]
    explainer = Explainer(model, X, Domain(immutable=[]), desired=desired)
    check_copy(explainer, X)
    check_plans(explainer, desired, X, {"optimal", "infeasible"})


@pytest.mark.parametrize("name", GENERAL)
def test_general(name):
    (model, desired), X = fitted(*GENERAL[name]), GENERAL[name][1]
    explainer = Explainer(model, X, Domain(immutable=[]), desired=desired)
    assert "Search: general" in repr(explainer)
    for method in ("auto", "igbs"):
        check_plans(explainer, desired, X, {"optimal", "found", "not_found"}, method)


@pytest.mark.parametrize("name", ["xgb categories", "lgb categories", "hist categories"])
def test_background_orders_its_categories_differently(name):
    model, _ = fitted(*EXACT[name])
    turned = NATIVE.assign(
        **{c: NATIVE[c].cat.reorder_categories(list(NATIVE[c].cat.categories)[::-1]) for c in ("job", "term")}
    )
    explainer = Explainer(model, turned.iloc[:, ::-1], Domain(immutable=[]), desired=1)
    check_copy(explainer, turned)
    check_plans(explainer, 1, turned, {"optimal"}, given=lambda rows: rows[NATIVE.columns])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model", [xgb(), lgb(), forest(), make_pipeline(StandardScaler(), logit()), CatBoostClassifier(**CATS)]
)
def test_fitted_on_an_array(model):
    X = NUMBERS.astype({"owner": bool})
    explainer = Explainer(model.fit(X.to_numpy(float), LABELS), X, Domain(immutable=[]), desired=1)
    for plan in explainer.prescribe_many(X.head(6)):
        assert plan.status in ("optimal", "already_met")
        with warnings.catch_warnings(action="ignore"):
            assert model.predict(plan.counterfactual.to_numpy(float)) == 1


@pytest.mark.parametrize(
    "model", [xgb(), lgb(), svm.SVC(decision_function_shape="ovo"), CatBoostClassifier(**CATS)]
)
def test_three_classes(model):
    explainer = Explainer(
        model.fit(NUMBERS, pd.qcut(MERIT, 3, labels=False)), NUMBERS, Domain(immutable=[]), desired=1
    )
    check_copy(explainer, NUMBERS)
    check_plans(explainer, 1, NUMBERS, {"optimal"})
    check_plans(explainer, 1, NUMBERS, {"found", "not_found"}, "igbs")


def test_a_function_that_writes_to_its_argument():
    def score(rows):
        rows["pay"] = rows.pay / 10
        return rows.pay - (rows.job == "cook")

    plan = Explainer(score, TEXT, Domain(immutable=[]), desired=(6, None)).prescribe(
        {**TEXT.iloc[0], "pay": 55, "job": "clerk"}
    )
    assert (plan.status, plan.actions) == ("optimal", {"pay": 60})


def in_thousands(rows):
    rows["pay"] = rows.pay / 1000
    return rows


@pytest.mark.parametrize(
    "step", [preprocessing.FunctionTransformer(in_thousands), StandardScaler(copy=False)]
)
def test_a_step_that_writes_to_its_argument(step):
    X = NUMBERS.astype(float)
    model = make_pipeline(step, svm.SVC()).fit(X.copy(), LABELS)
    for plan in Explainer(model, X, Domain(immutable=[]), desired=1).prescribe_many(X.head(8)):
        assert plan.success and model.predict(plan.counterfactual) == 1
        assert (plan.status == "already_met") == (model.predict(pd.DataFrame([plan.row])) == 1)


def test_a_classifier_that_gives_only_raw_margins_is_refused():
    with pytest.raises(ValueError, match="function"), warnings.catch_warnings(action="ignore"):
        Explainer(lgb(objective=log_loss).fit(NUMBERS, LABELS), NUMBERS, Domain(immutable=[]), desired=1)


def test_samplers_are_skipped_as_in_prediction():
    pipeline = pytest.importorskip("imblearn.pipeline")
    from imblearn.over_sampling import SMOTE

    model = pipeline.make_pipeline(StandardScaler(), SMOTE(random_state=0), xgb()).fit(NUMBERS, MERIT > 1)
    check_copy(Explainer(model, NUMBERS, Domain(immutable=[]), desired=True), NUMBERS)


@pytest.mark.parametrize(
    "name", ["imputed and one-hot", "lgb gaps", "gb huber", "hist categories", "logistic", "forest gaps"]
)
def test_storing_an_explainer_is_not_refitting(name, tmp_path):
    model, X, fitting = EXACT[name]
    model, desired = fitted(clone(model), X, fitting)
    explainer = Explainer(model, X, Domain(immutable=[]), desired=desired)
    joblib.dump(explainer, tmp_path / "explainer")
    for stored in (pickle.loads(pickle.dumps(explainer)), joblib.load(tmp_path / "explainer")):
        check_plans(stored, desired, X, {"optimal", "infeasible"})
