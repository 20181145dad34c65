"""The widget: its locks hold, its claims are true, and it says one thing at a time."""

import os
import re
import sys
from dataclasses import replace
from html import unescape
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import test_exactness
import test_safeguards
from families import FAMILIES
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from test_rules import add_rules, as_stored
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever, datasets
from acbfi._util.kernels import COMPILING, kernel

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("ACBFI_SEEDS", 1))
RNG = np.random.default_rng(0)
X = pd.DataFrame({"sav": RNG.integers(0, 21, 200), "amt": RNG.integers(0, 21, 200), "job": list("abcd") * 50})
X["pay"] = 2 * X.amt
LABELS = {
    "sav": Label("savings", unit="$"),
    "amt": Label("loan size"),
    "pay": Label("monthly payment"),
    "job": Label("kind of work", categories={"a": "casual", "d": "permanent"}),
    Label.SCORE: Label("your rating"),
}
DOMAIN = Domain(
    mutable=["sav", "amt", "job"],
    levers={"sav": Lever("up"), "amt": Lever("down")},
    formulas={"pay": "2 * amt"},
    rules=["amt >= 0.5 * before(amt)"],
    labels=LABELS,
)
ROW = {"sav": 2, "amt": 16, "job": "a", "pay": 32}


def rating(rows):
    return rows.sav - rows.pay + 3 * (rows.job == "d")


def explainer_for(domain=DOMAIN, model=rating, **options):
    return Explainer(model, X, domain, desired=(-20, None), **options)


def text_of(part):
    spaced = re.sub(r"<[^>]*>", " ", re.sub("</?span>", "", part.value))
    return " ".join(unescape(spaced).split())


def offered(widget, name):
    return [value for _, value in widget.controls[name].options]


def shown(widget):
    return {name: control.value for name, control in widget.controls.items()}


def note(widget, name):
    return text_of(
        next(
            box for box in widget.children if widget.controls[name] in getattr(box, "children", ())
        ).children[1]
    )


def lock(widget, **values):
    for name, value in values.items():
        widget.controls[name].value, widget.locks[name].value = value, True


def meets_the_goal(widget):
    marks = re.findall("[✓✗]", widget.readout.value + widget.notice.value)
    assert len(marks) == 1 and not (marks == ["✓"] and re.search("No (allowed )?plan", widget.notice.value))
    return marks == ["✓"]


def test_it_says_the_plan_and_its_cost():
    explainer = explainer_for()
    widget = explainer.explore(ROW)
    assert "isn't met yet: your rating is -30" in text_of(widget.readout) and note(widget, "sav") == "now $2"
    widget.controls["amt"].value, widget.controls["sav"].value = 8, 3
    widget.controls["job"].value = "d"
    text, plan, scale = (
        text_of(widget.readout),
        explainer.what_if(ROW, widget.actions),
        explainer.features.scale,
    )
    for part in (
        "✓ This meets the goal: your rating is -10.",
        "Raise savings from $2 to $3, lower loan size from 16 to 8 and change kind of work from casual to permanent.",
        "Expected side effects now expected monthly payment 32 16",
        f"Cost: {plan.cost:.3g} Cost is effort",
        f"loan size {8 / scale['amt']:.3g} 1 for every {scale['amt']:g}",
        "kind of work 1 1 for any change",
    ):
        assert part in text
    assert note(widget, "amt") == "from 16 · changed"
    lock(widget, sav=3)
    widget.reset.click()
    assert (
        widget.actions == {} and shown(widget).items() <= ROW.items() and not widget.controls["sav"].disabled
    )


def test_the_cost_names_a_band_that_no_plan_stops_at():
    domain = Domain(mutable=["job"], levers={"job": Lever(order=list("abcd"), values=["c", "d"])})
    widget = explainer_for(domain).explore(ROW)
    widget.controls["job"].value = "d"
    assert "job 3 1 for each step, and it steps over 'b'" in text_of(widget.readout)


def test_there_is_one_verdict():
    widget = explainer_for(max_levers=1, policy={"a reserve": "sav >= 3"}).explore(ROW)
    widget.controls["amt"].value = 8
    assert not meets_the_goal(widget) and re.search(
        "although your rating is -14.*a reserve", text_of(widget.readout)
    )
    widget.controls["sav"].value = 3
    assert (
        not meets_the_goal(widget)
        and "2 actions" in text_of(widget.readout)
        and "-13" not in text_of(widget.readout)
    )
    lock(widget, amt=8, sav=3)
    widget.best.click()
    assert (
        not meets_the_goal(widget)
        and "No allowed plan of up to 1 action keeps the locks" in widget.notice.value
    )
    widget.locks["amt"].value = False
    assert not widget.notice.value


def test_only_allowed_values_are_offered():
    widget = explainer_for(replace(DOMAIN, rules=[*DOMAIN.rules, "sav + amt >= 15"])).explore(ROW)
    assert offered(widget, "amt") == list(range(8, 17)) and offered(widget, "sav") == list(range(2, 21))
    lock(widget, amt=9)  # savings can still mend the rule
    assert not meets_the_goal(widget) and "sav + amt >= 15" in text_of(widget.readout)
    assert offered(widget, "sav") == [2, *range(6, 21)] and "the lock on loan size" in note(widget, "sav")
    widget.best.click()
    assert widget.actions == {"sav": 6, "amt": 9} and meets_the_goal(widget)
    assert "amt" not in explainer_for(replace(DOMAIN, rules=["amt >= before(amt)"])).explore(ROW).controls


def chain(direction):
    rows = pd.DataFrame({"a": range(21), "b": range(20, -1, -1)})
    domain = Domain([("a", "b")], [], levers={"b": Lever(direction)})
    return Explainer(lambda rows: 2 * rows.a + rows.b, rows, domain, desired=(26, None)).explore(
        {"a": 0, "b": 20}
    )


def test_a_lever_follows_the_graph_unless_it_is_locked():
    widget = chain(None)
    widget.controls["a"].value = 4
    assert (shown(widget), widget.actions) == ({"a": 4, "b": 16}, {"a": 4})
    assert note(widget, "b") == "from 20 · side effect"
    widget.locks["b"].value = True
    assert widget.actions == {"a": 4}
    widget.controls["a"].value = 5
    assert widget.actions == shown(widget) == {"a": 5, "b": 16}
    widget.reset.click()
    lock(widget, b=20)
    widget.controls["a"].value = 3
    assert (
        widget.actions == {"a": 3, "b": 20}
        and meets_the_goal(widget)
        and note(widget, "b") == "now 20 · held"
    )
    assert "for the side effect and for undoing it" in widget.readout.value
    widget.locks["b"].value = False
    assert shown(widget) == {"a": 3, "b": 17} and not meets_the_goal(widget)


def test_no_control_pushes_a_lever_the_wrong_way():
    widget = chain("down")
    widget.controls["b"].value, widget.controls["a"].value = 17, 2
    assert offered(widget, "b") == list(range(19))
    widget.locks["b"].value = True
    assert offered(widget, "a") == [0, 1, 2, 3]
    widget.locks["b"].value = False
    widget.controls["a"].value = 6
    assert (shown(widget), widget.actions) == ({"a": 6, "b": 14}, {"a": 6})


def test_a_lever_that_only_the_graph_can_put_where_it_is_locked():
    widget = chain("up")
    widget.controls["a"].value, widget.locks["b"].value = 4, True
    assert shown(widget)["b"] == 16 and offered(widget, "a") == [4]
    widget.best.click()
    assert widget.actions == {"a": 4} and "No allowed plan" in widget.notice.value


def test_a_fine_lever_still_takes_the_exact_plan():
    fine = pd.DataFrame({"x": np.linspace(0, 100, 50)})
    domain = Domain(mutable=["x"], levers={"x": Lever(step=0.01)})
    widget = Explainer(lambda rows: rows.x, fine, domain, desired=(33.33, None)).explore({"x": 0.005})
    widget.best.click()
    assert widget.controls["x"].value == 33.33 and len(widget.controls["x"].options) < 600


def test_cautions_are_shown_whoever_chose_the_plan():
    rows = pd.DataFrame(product(range(101), range(0, 101, 10)), columns=["income", "savings"])
    tree = DecisionTreeClassifier().fit(
        rows, (rows.income >= 70) | rows.income.isin([*range(30, 41), 55, 56])
    )
    domain = Domain(mutable=["income"], levers={"income": Lever(max_change=12)})
    explainer = Explainer(tree, rows, domain, desired=True)
    for income, cautions in ((45, 1), (62, 0), (53, 1)):
        widget, plan = explainer.explore(row := {"income": income, "savings": 0}), explainer.prescribe(row)
        widget.best.click()
        assert widget.actions == plan.actions and meets_the_goal(widget) and len(plan.cautions) == cautions
        assert all(each in text_of(widget.readout) for each in plan.cautions)
        assert widget.readout.value.count("Take care") == cautions
    lock(widget, income=56)
    assert meets_the_goal(widget) and plan.cautions[0] in text_of(widget.readout)
    widget.best.click()
    assert widget.actions == {"income": 56} and plan.cautions[0] in text_of(widget.readout)
    binding = Explainer(tree, rows, domain, desired=True, tolerance=0.25).explore(row)
    lock(binding, income=56)
    binding.best.click()
    assert not meets_the_goal(binding) and "overshot" in text_of(binding.readout)


def test_a_fill_has_its_room_and_its_caution_until_the_true_value_is_locked():
    rows = pd.DataFrame({"income": [*range(100), np.nan]})
    domain = Domain(mutable=["income"], levers={"income": Lever(fill=1)})
    explainer = Explainer(lambda rows: rows.income.fillna(0), rows, domain, desired=(90, None))
    widget, plan = explainer.explore(row := {"income": np.nan}), explainer.prescribe(row)
    widget.locks["income"].value = True
    widget.best.click()
    assert widget.actions == {} and "No allowed plan" in widget.notice.value
    widget.locks["income"].value = False
    widget.best.click()
    assert plan.cautions and all(
        each in text_of(widget.readout) for each in (*plan.cautions, *plan.instructions)
    )
    lock(widget, income=95)
    assert meets_the_goal(widget) and "Take care" not in widget.readout.value


def test_users_text_stays_text():
    odd = '<b>"A" & $1 to $2</b>'
    labels = dict.fromkeys(LABELS, Label(odd, unit=odd)) | {"job": Label(odd, categories={"a": odd})}
    widget = explainer_for(replace(DOMAIN, labels=labels), policy={odd: "sav >= 3"}).explore(ROW)
    widget.controls["amt"].value, widget.controls["job"].value = 8, "d"
    notes = [box.children[1] for box in widget.children if "acbfi-lever" in box._dom_classes]
    assert len(notes) == 3 and all(
        "<b>" not in part.value and odd in text_of(part) for part in (widget.readout, *notes)
    )
    for description in (control.description for control in widget.controls.values()):
        assert "<b>" not in description and unescape(description) == odd.replace("$", "<span>$</span>")


def test_it_shows_that_it_is_working_and_what_stopped_it():
    widget, signs = explainer_for().explore(ROW), []

    def compile_and_fail(*_):
        signs.append((text_of(widget.working), widget.best.disabled))
        scope = {"__name__": "acbfi.new"}
        exec("def new(): return 1", scope)
        kernel(scope["new"], cache=False)()
        signs.append(text_of(widget.working))
        raise OSError("the model is away")

    with patch("acbfi.widget.best_with_locks", compile_and_fail):
        widget.best.click()
    assert signs == [("Searching…", True), COMPILING] and "the model is away" in widget.notice.value
    assert not (widget.working.value or widget.readout.value or widget.best.disabled)
    widget.best.click()
    assert meets_the_goal(widget)


def test_explore_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match=r"acbfi\[notebooks\]"):
        explainer_for().explore(ROW)


def lock_some(rng, widget, world, row):
    """Lock up to two levers, children first among them, where they are or at another allowed value."""
    names = [
        name for name in widget.controls if name in row and name != "tenure" and row[name].notna().item()
    ]
    names = sorted(
        rng.permutation(names).tolist(), key=lambda name: rng.random() - (name in world.parents) / 2
    )
    locks = {}
    for name in names[: rng.integers(1, 3)]:
        now = row[name].item()
        values = [value for value in offered(widget, name) if value in (now, *world.options(name, now))]
        if values:
            locks[name] = now if now in values and rng.random() < 0.6 else values[rng.integers(len(values))]
            lock(widget, **{name: locks[name]})
    return locks


def check_claim(widget, locks, plans, objective, best):
    """The notice and the plan are the oracle's, whose `objective` is infinite for `plans` that fail."""
    assert all(shown(widget)[name] == value for name, value in locks.items())
    assert meets_the_goal(widget) == (best < np.inf)
    if best == np.inf:
        assert "No allowed plan" in widget.notice.value
    else:
        assert re.match("This is the cheapest plan(?! found)|No change", text_of(widget.notice))
        assert objective[plans.index(widget.actions)] == pytest.approx(best, abs=1e-7)


def keeps(rows, locks):
    return np.all([np.ones(len(rows), bool), *(rows[name] == value for name, value in locks.items())], axis=0)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", test_exactness.FAMILIES)
def test_the_best_plan_with_locks_equals_brute_force(family, seed):
    world, explainer, meets, settings = test_exactness.make_case(family, seed)
    rng = np.random.default_rng([seed, 29])
    for i in world.X.index[~meets(world.X)][:3]:
        widget = explainer.explore(row := world.X.loc[[i]])
        locks, plans = lock_some(rng, widget, world, row), world.plans(row, settings["max_levers"])
        rows, cost = world.play(row, plans)
        objective = cost + [settings["lever_penalty"] * len(plan) for plan in plans]
        objective[~(meets(rows) & keeps(rows, locks))] = np.inf
        widget.best.click()
        check_claim(widget, locks, plans, objective, objective.min())


@pytest.mark.parametrize("seed", range(4 * SEEDS))
def test_locks_with_rules_and_policies_equal_brute_force(seed):
    rng = np.random.default_rng([seed, 30])
    world, domain, y = test_exactness.make_world(rng, False)
    domain, policy = add_rules(rng, world, domain)
    del world.allowed["tenure"]
    stored = as_stored(world.X)
    model, goal, meets = FAMILIES[list(FAMILIES)[seed % len(FAMILIES)]](rng, stored, y, [])
    explainer = Explainer(model, stored, domain, **goal, max_levers=2, policy=policy, safeguards=False)
    for i in world.X.index[~meets(stored)][:3]:
        widget = explainer.explore(as_stored(row := world.X.loc[[i]]), exclude=["tenure"])
        locks, plans = lock_some(rng, widget, world, row), world.plans(row, 2)
        rows, cost = world.play(row, plans)
        objective = cost + [0.5 * len(plan) for plan in plans]
        objective[~(meets(as_stored(rows)) & world.passes_policy(row, rows) & keeps(rows, locks))] = np.inf
        widget.best.click()
        check_claim(widget, locks, plans, objective, objective.min())


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_locks_under_the_safeguards_equal_brute_force(seed, opaque):
    rng, world, model, domain, goal, meets = test_safeguards.make_case(seed)
    if opaque:
        model, goal = (lambda rows: meets(rows) * 1), (1, None)
    explainer = Explainer(model, world.X, domain, desired=goal, max_levers=2)
    patched, own = test_safeguards.random_trends(rng, explainer, world.allowed, 30)
    for i in world.X.index[~meets(world.X)][:2]:
        with patched:
            widget = explainer.explore(row := world.X.loc[[i]])
        locks, sign = lock_some(rng, widget, world, row), test_safeguards.toward(explainer, row)
        trends = {name: (sign * way, clear) for name, (way, clear) in own(row).items() if name not in locks}
        scales = {
            name: world.scale(name) * (name not in locks) for name in world.allowed
        }  # a lock isn't overshot
        exact = replace(world)
        exact.scale, exact.play = scales.get, world.play
        plans, holds, forgives = test_safeguards.outcomes(
            exact, row, lambda rows, locks=locks: meets(rows) & keeps(rows, locks), only_allowed=opaque
        )
        objective = world.play(row, plans, trends, 0.5)[1] + [0.5 * len(plan) for plan in plans]
        objective[~(forgives if forgives.any() else holds)] = np.inf
        widget.best.click()
        check_claim(widget, locks, plans, objective, objective.min())


@pytest.mark.parametrize(
    "name, children, parent",
    [("german_credit", ["duration"], "credit_amount"), ("diabetes", ["glucose", "bloodpressure"], "bmi")],
)
def test_locks_hold_for_everyone_who_is_declined(name, children, parent):
    data = datasets.load(name)
    if name == "diabetes":
        data = replace(
            data, domain=replace(data.domain, labels={Label.SCORE: Label("risk", complement=True)})
        )
    frame = data.X.astype(dict.fromkeys(data.X.select_dtypes(exclude="number"), "category"))
    train, test, y, _ = train_test_split(frame, data.y, random_state=0)
    model = XGBClassifier(n_estimators=100, max_depth=3, learning_rate=0.05, enable_categorical=True).fit(
        train, y
    )
    explainer = Explainer(model, train, data.domain, desired=0, threshold=0.7)
    declined, rng = test[model.predict_proba(test)[:, 0] < 0.7], np.random.default_rng(0)
    ends, said = declined.astype(object), []
    for i in declined.index:
        widget, child = explainer.explore(declined.loc[[i]]), children[i % len(children)]
        locks = {child: shown(widget)[child]} if child in widget.controls else {}
        lock(widget, **locks)
        if parent in widget.controls and rng.random() < 0.3:
            locks[parent] = rng.choice(offered(widget, parent))
            lock(widget, **{parent: locks[parent]})
        widget.best.click()
        assert locks.items() <= shown(widget).items() and len(widget.actions) <= 3
        assert re.match("This is the cheapest plan(?! found)|No allowed plan", text_of(widget.notice))
        plan = explainer.what_if(
            declined.loc[[i]], widget.actions
        )  # for the side effects that have no control
        for column, value in (plan.counterfactual.iloc[0].to_dict() | shown(widget)).items():
            ends.loc[i, column] = value
        percent = re.search(r"[✓✗].*? is ([\d.]+)%", text_of(widget.readout))[1]
        said.append((meets_the_goal(widget), float(percent) / 100))
    (ticks, scores), real = zip(*said, strict=True), model.predict_proba(ends.astype(frame.dtypes))[:, 0]
    assert list(ticks) == (real >= 0.7).tolist() and len(declined) > 80 and sum(ticks) > 20
    assert scores == pytest.approx(1 - real if name == "diabetes" else real, abs=0.0051)


def test_changes_that_fall_short_never_replace_better_ones_made_by_hand():
    grid = pd.DataFrame(product(range(11), range(41)), columns=["steady", "wavy"])
    explainer = Explainer(
        lambda rows: rows.steady + 0.3 * np.cos(np.pi * rows.wavy),
        grid,
        Domain(immutable=[]),
        desired=(20, None),
    )
    widget = explainer.explore({"steady": 0, "wavy": 1})
    widget.best.click()
    assert widget.actions == {"steady": 10} and "These changes help, but" in text_of(widget.notice)
    widget.controls["wavy"].value = 2
    widget.best.click()
    assert widget.actions == {"steady": 10, "wavy": 2} and text_of(widget.notice).endswith("meets the goal.")
