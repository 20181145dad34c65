"""Every plot, on small, wide and odd inputs: labels stay apart, stay inside the figure and stay text."""

import subprocess
import sys
from functools import cache
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.text import Text
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from acbfi import SCM, Domain, Explainer, Lever, datasets, plots
from acbfi.cbfi import local_cbfi

ODD = ["$5-$10", "<b>x</b>", r"$\frac$", "_hidden"]


@pytest.fixture(autouse=True)
def close_figures(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("A plot called show."))
    yield
    plt.close("all")


def drawn(ax):
    "The strings that reach the renderer, once they are known to be legible and not typeset as formulas."
    figure, strings, boxes = ax.figure, [], []
    draw, draw_text = Text.draw, RendererAgg.draw_text

    def record_box(text, renderer):
        count = len(strings)
        draw(text, renderer)
        if len(strings) > count:
            boxes.append((text.get_text(), Text.get_window_extent(text, renderer).padded(-0.5)))

    def record_string(renderer, gc, x, y, string, prop, angle, ismath=False, mtext=None):
        assert not ismath, string
        strings.append(string)
        draw_text(renderer, gc, x, y, string, prop, angle, ismath, mtext)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record_box)
        patch.setattr(RendererAgg, "draw_text", record_string)
        figure.canvas.draw()
    assert not [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)]
    page = figure.bbox.padded(1)
    assert not [text for text, box in boxes if not (page.contains(*box.min) and page.contains(*box.max))]
    return "\n".join(strings)


@cache
def wide(width):
    "An explainer over `width` features with awkward names, some people, and a plan with downstream effects."
    rng = np.random.default_rng(0)
    names = [*ODD, *(f"a_rather_long_feature_name_{i}" for i in range(len(ODD), width))]
    X = pd.DataFrame(rng.normal(size=(200, width)).round(1), columns=names)
    edges = [(names[i // 3], names[i]) for i in range(1, width)] + [(names[0], names[5])]
    for parent, child in edges:
        X[child] += X[parent] / 2

    def model(rows):
        values = rows.to_numpy()
        return values[:, :4].sum(axis=1) + (values[:, 1:] * values[:, :-1]) @ np.cos(range(width - 1)) / 9

    explainer = Explainer(model, X, Domain(edges, immutable=names[-1:]), desired=(1, None))
    people = X[(model(X) < 0) & (X[ODD[0]] < 0)][:3]
    return explainer, people, explainer.what_if(people.iloc[0], {ODD[0]: 1.5, ODD[1]: 1.0})


OF_DIAGNOSIS = [plots.decomposition, plots.interaction_graph, plots.interaction_heatmap]
OF_PLAN = [plots.causal_graph, plots.waterfall, plots.boundary]


@pytest.mark.parametrize("width", [8, 30, 200])
@pytest.mark.parametrize("plot", OF_DIAGNOSIS)
def test_diagnosis_labels(plot, width):
    text = drawn(plot(wide(width)[2].diagnosis, top=30))
    assert "(30 of 200 shown)" in text if width == 200 else all(name in text for name in ODD)


@pytest.mark.parametrize("width", [8, 30, 200])
@pytest.mark.parametrize("plot", OF_PLAN)
def test_plan_labels(plot, width):
    text = drawn(plot(wide(width)[2]))
    assert ODD[0] in text and ODD[1] in text


@pytest.mark.parametrize("plot", OF_DIAGNOSIS + OF_PLAN)
def test_draws_on_the_axes_given(plot):
    plan, ax = wide(30)[2], plt.subplots(figsize=(8, 5), layout="constrained")[1]
    assert plot(plan if plot in OF_PLAN else plan.diagnosis, ax=ax) is ax
    assert drawn(ax) and len(plt.get_fignums()) == 1


def test_waterfall_adds_up_when_small_changes_share_a_bar():
    plan = wide(30)[2]
    ax = plots.waterfall(plan)
    assert len(ax.patches) < len(plan.actions) + len(plan.downstream)
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(plan.score_after - plan.score_before)


def test_graphs_of_every_source_and_shape():
    explainer, chain = wide(8)[0], [(f"step {i}", f"step {i + 1}") for i in range(29)]
    for source in (explainer, explainer.scm, explainer.domain):
        assert ODD[0] in drawn(plots.causal_graph(source))
    assert "step 29" in drawn(plots.causal_graph(SCM(chain)))
    assert "no edges" in drawn(plots.causal_graph(Domain(immutable=[])))
    assert "no edges" in drawn(plots.causal_graph(Domain(immutable=[f"column {i}" for i in range(30)])))
    with pytest.raises(TypeError, match="not list"):
        plots.causal_graph(chain)


def priced(rows):
    return rows["band"].map(dict(zip(ODD, range(4), strict=True))) + rows["owner"] + rows["term"] / 12


SHOP = pd.DataFrame({"band": ODD * 3, "owner": [True, False, False] * 4, "term": [36] * 6 + [60] * 6})


@pytest.mark.parametrize(
    ("desired", "status", "title"),
    [
        ((8.5, 9), "optimal", "meets the goal"),
        ((None, 5), "already_met", "met already"),
        ((99, None), "infeasible", "No plan exists"),
    ],
)
def test_categories_and_numeric_goals(desired, status, title):
    plan = Explainer(priced, SHOP, Domain(immutable=[]), desired=desired).prescribe(SHOP.iloc[0])
    assert plan.status == status
    assert title in drawn(plots.waterfall(plan))
    ax = plots.boundary(plan, ["band", "term"])
    assert all(name in drawn(ax) for name in ODD)
    assert np.ptp(ax.collections[0].get_array()) == 5
    assert "no edges" in drawn(plots.causal_graph(plan))
    assert "No interactions" in drawn(plots.interaction_graph(plan.diagnosis))


def test_a_derived_column_is_marked_and_what_a_rule_forbids_is_hatched():
    X = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30.0)[::-1], "total": 29.0})
    for rules in ([], ["a <= b"]):
        levers = dict.fromkeys("ab", Lever(low=-9, high=99))
        domain = Domain(mutable=["a", "b"], formulas={"total": "a + b"}, rules=rules, levers=levers)
        plan = Explainer(lambda rows: rows.total, X, domain, desired=(35, None)).what_if(X.iloc[5], {"a": 12})
        assert ("ruled out" in drawn(plots.boundary(plan, ["a", "b"]))) == bool(rules)
    assert "derived" in drawn(plots.causal_graph(domain))


def test_one_lever_one_feature_and_gaps():
    X = pd.DataFrame({"a": np.arange(30.0), "b": np.arange(30.0) % 7, "c": [np.nan, 1, 2] * 10})
    model = DecisionTreeClassifier(random_state=0).fit(X, X.a // 10)
    domain = Domain(immutable=["b"], levers={"a": Lever(direction="up")})
    plan = Explainer(model, X, domain, desired=2).prescribe(X.iloc[3], "igbs")
    assert "cut-off" not in drawn(plots.waterfall(plan))  # three classes have none
    assert "ruled out" in drawn(plots.boundary(plan))
    assert plots.boundary(plan, limits={"a": (0, 8)}).collections[0].get_array().max() == 0
    for levers in (["a"], ["a", "a"], ["a", "c"]):
        with pytest.raises(ValueError, match="two different features"):
            plots.boundary(plan, levers)
    lone = Explainer(lambda rows: rows.a, X[["a"]], Domain(immutable=[]), desired=(20, None)).what_if(
        X.iloc[0], {"a": 25}
    )
    assert all(drawn(plot(lone.diagnosis)) for plot in OF_DIAGNOSIS)
    with pytest.raises(ValueError, match="needs two features"):
        plots.boundary(lone)
    with pytest.raises(ValueError, match="top must be"):
        plots.decomposition(lone.diagnosis, top=0)


@pytest.mark.parametrize("groups", [2, 30])
def test_audit(groups):
    names = [*ODD, *range(30)][:groups]
    columns = {"people": 1200, "with_plan": 0.6, "with_plan_low": 0.5, "with_plan_high": 0.7}
    table = pd.DataFrame(
        columns | {"proved_none": 0.3, "cost": 2.0, "cost_low": 1.0, "cost_high": 3.0}, names
    )
    table.loc[ODD[1], ["cost", "cost_low", "cost_high"]] = np.nan
    text = drawn(plots.audit(table))
    assert "$5-$10 (1,200)" in text and "2.00 (1.00 to 3.00)" in text


@pytest.mark.parametrize("width", [8, 30])
def test_population_shares_and_check(width):
    explainer, people, _ = wide(width)
    X = explainer.scm.propagator.features.schema.frame(explainer.scm.sample)
    tree = DecisionTreeClassifier(random_state=0).fit(X, explainer.model(X) > 1)
    check = SCM(explainer.domain.edges[:2] + explainer.domain.edges[3:]).fit(X).check()
    for plot, result in [
        (plots.population, explainer.diagnose_many(people)),
        (plots.cbfi_shares, local_cbfi(tree, people.iloc[0], X)),
        (plots.cbfi_shares, local_cbfi(explainer.model, people.iloc[0], X)),
        (plots.graph_check, check),
    ]:
        assert ODD[0] in drawn(plot(result, top=30))


def test_importing_acbfi_loads_no_plotting_library():
    code = "import sys, acbfi; sys.exit('matplotlib' in sys.modules or 'seaborn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", sorted(set(plots.__all__) - {"causal_graph"}))
def test_the_wrong_kind_of_result_is_named(name):
    with pytest.raises(TypeError, match="This plot takes .*, not this list"):
        getattr(plots, name)([])


def test_every_plot_uses_the_labels():
    data = datasets.make_loans(400)
    numbers = ["annual_income", "dti", "int_rate", "loan_amount"]
    model = make_pipeline(make_column_transformer((StandardScaler(), numbers)), LogisticRegression())
    explainer = Explainer(model.fit(data.X, data.y), data.X, data.domain, desired=0, threshold=0.9)
    rows = data.X[model.predict_proba(data.X)[:, 0] < 0.85].head(6)
    plans = explainer.prescribe_many(rows)
    plan = next(plan for plan in plans if plan.actions)
    for ax in (
        plots.waterfall(plan),
        plots.boundary(plan, ["dti", "loan_amount"]),
        plots.causal_graph(plan),
        plots.causal_graph(data.domain),
        plots.graph_check(explainer.scm.check()),
        plots.decomposition(plan.diagnosis),
        plots.interaction_graph(plan.diagnosis),
        plots.interaction_heatmap(plan.diagnosis),
        plots.population(explainer.diagnose_many(rows)),
    ):
        text = drawn(ax)
        assert "debt-to-income ratio" in text
        assert "dti" not in text and "loan_amount" not in text
    assert "RENT" not in drawn(plots.audit(plans.audit("home_ownership")))


def schedule_of(start, periods=12, drift=0.0):
    "Three of the awkward names are slow levers, and the fourth drifts."
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 30, (200, 4)), columns=ODD)
    levers = dict.fromkeys(ODD[1:], Lever("up", per_period=1))
    domain = Domain(immutable=ODD[:1], levers=levers, drift={ODD[0]: drift})
    explainer = Explainer(lambda rows: rows.sum(axis=1), X, domain, desired=(40, None))
    return explainer.schedule(dict.fromkeys(ODD, start), periods)


def test_schedule_draws_the_real_scores_and_each_path():
    schedule, ax = schedule_of(6), plt.subplots(figsize=(8, 6), layout="constrained")[1]
    assert plots.schedule(schedule, ax=ax) is ax and len(plt.get_fignums()) == 1
    top, *paths = ax.child_axes
    assert top.lines[0].get_ydata().tolist() == schedule.steps.score.tolist()
    assert [path.lines[0].get_ydata().tolist() for path in paths] == schedule.steps[ODD[1:]].T.values.tolist()
    text = drawn(ax)
    assert "in 6 periods" in text and "cut-off 40" in text and all(name in text for name in ODD[1:])
    with pytest.raises(TypeError, match="one Schedule"):
        plots.schedule(schedule.plan)


@pytest.mark.parametrize(
    "settings, title, panels",
    [
        ((6, 12, 16), "Waiting meets the goal in 1 period", 2),
        ((1, 3, 1), "No plan exists within 3 periods", 2),
        ((1, 0), "No plan exists within 0 periods", 1),
        ((20,), "The goal is met already", 1),
    ],
)
def test_schedules_with_no_action(settings, title, panels):
    ax = plots.schedule(schedule_of(*settings))
    assert title in drawn(ax) and len(ax.child_axes) == panels
