"""The main job, from a wheel with the core requirements only. Run a copy of this outside the checkout."""

import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import acbfi
from acbfi import Domain, Explainer, Plans, datasets

package = Path(acbfi.__file__).parent
assert package.parent.samefile(sysconfig.get_path("purelib")), f"{package} isn't an installed wheel"
assert (package / "py.typed").exists()
assert not (package / "_website").exists() and not (package / "_modidx.py").exists(), (
    "Only the site uses these"
)

data = datasets.load("german_credit")
train, new = data.X[:800], data.X[800:]
text = (
    OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    make_column_selector(dtype_exclude="number"),
)
model = make_pipeline(
    make_column_transformer(text, remainder="passthrough"),
    GradientBoostingClassifier(n_estimators=50, random_state=0),
).fit(train, data.y[:800])
declined = new[model.predict(new) == 1].head(5)

explainer = Explainer(model, train, data.domain, desired=0)
assert explainer.diagnose(declined.iloc[0]).reasons()
plans = explainer.prescribe_many(declined)
assert plans[0] == explainer.prescribe(declined.iloc[0])
assert all(plan.status == "optimal" for plan in plans) and not model.predict(plans.counterfactuals).any()

with TemporaryDirectory() as folder:
    report, records, domain = (Path(folder, name) for name in ("report.html", "plans.jsonl", "domain.toml"))
    explainer.report(declined.iloc[0]).save(report)
    assert all(step in report.read_text(encoding="utf-8") for step in plans[0].instructions)

    plans.save(records)
    data.domain.save(domain)
    stored, later = Plans.load(records), Explainer(model, train, Domain.load(domain), desired=0)
    assert stored == plans and later.verify(stored).holds.all()

print(f"acbfi {acbfi.__version__} fitted, diagnosed, prescribed, reported, saved and loaded. {plans}")
