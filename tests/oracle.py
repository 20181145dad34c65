"""Brute force over every allowed plan, written from the documented rules and not from the package's code."""

import ast
import itertools
import re
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd


def evaluate(text, new, old):
    """An expression by pandas, with NaN where a number has no value."""
    rows = new.join(old.add_prefix("before_"))

    def by_pandas(node):
        return rows.eval(ast.unparse(Choices().visit(node)), engine="python")

    class Choices(ast.NodeTransformer):
        def visit_IfExp(self, node):  # pandas has no `if`, so each becomes a column
            chosen = np.where(*map(by_pandas, (node.test, node.body, node.orelse)))
            rows[name := f"choice_{rows.shape[1]}"] = chosen
            return ast.Name(name)

    with np.errstate(all="ignore"):
        result = by_pandas(ast.parse(re.sub(r"before\((\w+)\)", r"before_\1", text), mode="eval").body)
    return result if result.dtype == bool else result.where(np.isfinite(result))


@dataclass
class World:
    """A small problem whose rules are spelt out in full."""

    X: pd.DataFrame
    parents: dict  # Each child's parents, with children in causal order
    allowed: dict  # Each lever's values
    direction: dict
    max_change: dict
    bounds: dict
    weight: dict
    ranks: dict  # Each ordered category's labels
    immutable: list
    mechanisms: dict = field(default_factory=dict)  # Other than a line: (old rows, new rows) -> the child
    formulas: dict = field(default_factory=dict)
    rules: list = field(default_factory=list)  # Each is (text, the numbers in it that must have a value)
    policy: list = field(default_factory=list)
    min_change: dict = field(default_factory=dict)
    fill: dict = field(default_factory=dict)  # What it costs to state a value for each lever's gap
    slopes: dict = field(default_factory=dict)  # By child: in place of those that fit `X`

    def versions(self, explainer):
        """This world with the slopes of each other version of an explainer's graph. Those are given, like the model."""
        graph = explainer.scm.propagator
        names = graph.features.schema.names
        refits = {names[j]: graph.refits(j) for j in np.flatnonzero(graph.doubted)}
        return [
            replace(self, slopes={child: own[k].weights for child, own in refits.items()})
            for k in range(19 if refits else 0)
        ]

    def scale(self, name):
        values = self.X[name].dropna()
        return (values - values.median()).abs().median() or values.std() or 1

    def price(self, name, old, new):
        if name in self.formulas:
            return 0
        if name in self.ranks and len(self.ranks[name]) > 2:
            rank = {label: i for i, label in enumerate(self.ranks[name])}
            distance = new.astype(object).map(rank) - old.astype(object).map(rank)
            return self.weight[name] * distance.abs().astype(float).fillna(0)
        if self.X[name].nunique() == 2 or not pd.api.types.is_numeric_dtype(self.X[name]):
            return self.weight[name] * ((old != new) & old.notna())
        return self.weight[name] * (new - old).abs().fillna(0) / self.scale(name)

    def options(self, name, now):
        if pd.isna(now):
            return list(self.allowed[name]) if name in self.fill else []
        place = self.ranks[name].index if name in self.ranks else lambda value: value
        values = [value for value in self.allowed[name] if value != now]
        if sign := self.direction.get(name):
            values = [value for value in values if sign * (place(value) - place(now)) > 0]
        if name in self.max_change:
            values = [v for v in values if abs(place(v) - place(now)) <= self.max_change[name] + 1e-9]
        if name in self.min_change:
            values = [v for v in values if abs(place(v) - place(now)) >= self.min_change[name] - 1e-9]
        return values + [now] * any(cause in self.allowed for cause in self.causes(name))

    def causes(self, name):
        parents = [] if name in self.immutable else self.parents.get(name, [])
        return {cause for parent in parents for cause in (parent, *self.causes(parent))}

    def effect(self, child, old, new):
        complete = self.X[[child, *self.parents[child]]].dropna()
        design = pd.get_dummies(complete[self.parents[child]], dtype=float)
        slopes = np.linalg.lstsq(
            design - design.mean(), complete[child] - complete[child].mean(), rcond=1e-9
        )[0]
        old, new = (pd.get_dummies(rows[self.parents[child]], dtype=float) for rows in (old, new))
        old, new = (rows.reindex(columns=design.columns, fill_value=0.0) for rows in (old, new))
        return (new - old).fillna(0) @ self.slopes.get(child, slopes)

    def follow(self, name, old, new):
        """Where the graph takes a child, and whether it has a value there."""
        now, parents = old[name], self.parents[name]
        moved = ((old[parents] != new[parents]) & old[parents].notna()).any(axis=1) & now.notna()
        if name in self.formulas:
            before, after = (evaluate(self.formulas[name], rows, old) for rows in (old, new))
            return (after + (now - before).fillna(0)).where(
                moved & (after != before), now
            ), after.notna() | ~moved
        natural = (
            self.mechanisms[name](old, new) if name in self.mechanisms else now + self.effect(name, old, new)
        )
        if name in self.bounds:
            low, high = self.bounds[name]
            natural = natural.round() if self.X[name].dtype.kind == "i" else natural
            natural = natural.clip(np.minimum(low, now), np.maximum(high, now))
        return natural.where(moved, now), True

    def holds(self, condition, old, new):
        text, numbers = condition
        defined = [evaluate(number, new, old).notna() for number in numbers]
        read = new[[name for name in self.X if re.search(rf"\b{name}\b", text)]]
        earlier = old[re.findall(r"before\((\w+)\)", text)]
        known = read.notna().all(axis=1) & earlier.notna().all(axis=1)
        return np.all([evaluate(text, new, old), known, *defined], axis=0)

    def stated(self, old, new):
        """The cells that were filled, and the derived ones that read them."""
        stated = old.isna() & new.notna()
        for name in self.formulas:
            stated[name] = stated[self.parents[name]].any(axis=1)
        return stated

    def allows_with_fills(self, rule, old, new):
        """A stated value was true before the plan too."""
        stated, allowed = self.stated(old, new), np.ones(len(old), bool)
        for flags, rows in stated.groupby(list(stated)).indices.items():
            names, after = list(itertools.compress(stated, flags)), new.iloc[rows]
            before = old.iloc[rows].assign(**after[names])
            for name in set(names) & set(self.formulas):
                before[name] = evaluate(self.formulas[name], before, before)
            allowed[rows] = self.allows(rule, before, after, names)
        return allowed

    def allows(self, rule, old, new, stated=()):
        """Each clause holds, or failed already and is no worse, whatever the gaps hold.

        All `old` rows are one, but for what was `stated`. A clause that reads that, and no gap, must hold.
        """
        text, numbers = rule
        tree = ast.parse(text.replace(" in [", " == ["), mode="eval").body
        if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
            return np.all(
                [self.allows((ast.unparse(part), []), old, new, stated) for part in tree.values], axis=0
            )
        read = [name for name in self.X if re.search(rf"(?<!before\()\b{name}\b", text)]
        gaps = [name for name in read if new[name].isna().all()]
        fills = [
            dict(zip(gaps, each, strict=True)) for each in itertools.product([-1e3, 1e3], repeat=len(gaps))
        ]
        pairs = [(old.assign(**fill), new.assign(**fill)) for fill in fills]
        holds = np.all([self.holds(rule, before, after) for before, after in pairs], axis=0)
        if any(re.search(rf"\b{name}\b", text) for name in stated):
            if not gaps:
                return holds
        elif all(self.holds(rule, before[:1], before[:1])[0] for before, _ in pairs):
            return holds

        def same(names):
            return ((old[names] == new[names]) | old[names].isna()).all(axis=1).to_numpy()

        no_worse = same(read)
        sides = [tree.left, *tree.comparators] if isinstance(tree, ast.Compare) else []
        if sides and isinstance(tree.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            sign = 1 if isinstance(tree.ops[0], ast.Lt | ast.LtE) else -1
            shortfall = f"{sign} * (({ast.unparse(sides[0])}) - ({ast.unparse(sides[1])}))"
            rises = [
                evaluate(shortfall, after, before) - evaluate(shortfall, before, before)
                for before, after in pairs
            ]
            no_worse = no_worse | np.all(np.array(rises) <= 1e-9, axis=0)
        return holds | no_worse & same([*{cause for name in gaps for cause in self.causes(name)}])

    def surcharge(self, name, trend, start, end):
        """In lever penalties: four against a trend, and otherwise two if it is weak or unclear."""
        way, clarity = trend
        if name in self.ranks:
            start, end = (each.astype(object).map(self.ranks[name].index) for each in (start, end))
        change = (end - start).astype(float).fillna(0).to_numpy()
        against = (way * change < 0) & (clarity != "unclear")
        return np.where(against, 4, 2 * ((change != 0) & (clarity != "clear") & (way != 0)))

    def play(self, row, plans, trends=(), penalty=0):
        """The rows that `plans` (dicts of actions) lead to, and their costs, with any charges for `trends`."""
        old = row.loc[row.index.repeat(len(plans))].reset_index(drop=True)
        new, cost = old.copy(), np.zeros(len(plans))
        for name in [*(name for name in self.X if name not in self.parents), *self.parents]:
            now = natural = old[name]
            if name in self.parents and name not in self.immutable:
                stated = self.stated(old, new) if self.fill else None
                seen = (old, new) if stated is None else (old.mask(stated), new.mask(stated))
                natural, defined = self.follow(name, *seen)
                if name in self.formulas and stated is not None:
                    complete = new[self.parents[name]].notna().all(axis=1)
                    value = evaluate(self.formulas[name], new, old).where(complete)
                    natural = value.where(stated[name], natural)
                    defined = (value.notna() | ~complete & now.isna()).where(stated[name], defined)
                natural, cost = natural.fillna(now), np.where(defined, cost, np.inf)
            final = pd.Series([plan.get(name, value) for plan, value in zip(plans, natural, strict=True)])
            cost += self.price(name, now, natural) + self.price(name, natural, final)
            cost += self.fill.get(name, 0) * (now.isna() & final.notna())
            if name in trends:
                cost += penalty * self.surcharge(name, trends[name], natural, final)
            if name in self.parents and name in self.direction:
                cost = np.where(self.direction[name] * (final - natural) < 0, np.inf, cost)
            new[name] = final.astype(self.X[name].dtype)
        for rule in self.rules:
            cost = np.where(
                (self.allows_with_fills if self.fill else self.allows)(rule, old, new), cost, np.inf
            )
        return new, np.asarray(cost)

    def passes_policy(self, row, new):
        old = row.loc[row.index.repeat(len(new))].set_axis(new.index)
        old = old.fillna(new[list(self.fill)])
        return np.all(
            [np.ones(len(new), bool), *(self.holds(each, old, new) for each in self.policy)], axis=0
        )

    def plans(self, row, max_levers):
        options = {name: self.options(name, row[name].iloc[0]) for name in self.allowed}
        return [
            dict(zip(names, values, strict=True))
            for size in range(max_levers + 1)
            for names in itertools.combinations(options, size)
            for values in itertools.product(*(options[name] for name in names))
        ]

    def best(self, row, meets, max_levers, penalty, trends=(), versions=()):
        """The least cost plus penalty of any plan that `meets` accepts: in all `versions`, if any does."""
        plans = self.plans(row, max_levers)
        rows, cost = self.play(row, plans, trends, penalty)
        accepted = meets(rows) & self.passes_policy(row, rows)
        objective = np.where(accepted, cost + penalty * np.array(list(map(len, plans))), np.inf)
        sure = np.flatnonzero(np.isfinite(objective))
        for world in versions:
            doubted = {cause for child in world.slopes for cause in self.causes(child)}
            if not len(sure) or not doubted & plans[sure[objective[sure].argmin()]].keys():
                break
            rows, cost = world.play(row, [plans[k] for k in sure])
            sure = sure[meets(rows) & self.passes_policy(row, rows) & np.isfinite(cost)]
        return objective[sure].min() if len(sure) else objective.min()
