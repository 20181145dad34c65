"""Brute force over every allowed plan, written from the documented rules and not from the package's code."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass
class World:
    """A small problem whose rules are spelt out in full."""

    X: pd.DataFrame
    parents: dict  # Each numeric child's parents, with children in causal order
    allowed: dict  # Each lever's values
    direction: dict
    max_change: dict
    bounds: dict
    weight: dict
    ranks: dict  # Each ordered category's labels
    immutable: list

    def scale(self, name):
        values = self.X[name].dropna()
        return (values - values.median()).abs().median() or values.std() or 1

    def price(self, name, old, new):
        if name in self.ranks and len(self.ranks[name]) > 2:
            rank = {label: i for i, label in enumerate(self.ranks[name])}
            return self.weight[name] * (new.map(rank) - old.map(rank)).abs().astype(float).fillna(0)
        if self.X[name].nunique() == 2 or not pd.api.types.is_numeric_dtype(self.X[name]):
            return self.weight[name] * ((old != new) & old.notna())
        return self.weight[name] * (new - old).abs().fillna(0) / self.scale(name)

    def options(self, name, now):
        if pd.isna(now):
            return []
        place = self.ranks[name].index if name in self.ranks else lambda value: value
        values = [value for value in self.allowed[name] if value != now]
        if sign := self.direction.get(name):
            values = [value for value in values if sign * (place(value) - place(now)) > 0]
        if name in self.max_change:
            values = [v for v in values if abs(place(v) - place(now)) <= self.max_change[name] + 1e-9]
        return values

    def effect(self, child, old, new):
        complete = self.X[[child, *self.parents[child]]].dropna()
        design = pd.get_dummies(complete[self.parents[child]], dtype=float)
        slopes = np.linalg.lstsq(
            design - design.mean(), complete[child] - complete[child].mean(), rcond=1e-9
        )[0]
        old, new = (pd.get_dummies(rows[self.parents[child]], dtype=float) for rows in (old, new))
        old, new = (rows.reindex(columns=design.columns, fill_value=0.0) for rows in (old, new))
        return (new - old).fillna(0) @ slopes

    def play(self, row, plans):
        """The rows that `plans` (dicts of actions) lead to, and their costs."""
        old = row.loc[row.index.repeat(len(plans))].reset_index(drop=True)
        new, cost = old.copy(), np.zeros(len(plans))
        for name in [*(name for name in self.X if name not in self.parents), *self.parents]:
            now = natural = old[name]
            if name in self.parents and name not in self.immutable:
                natural, (low, high) = now + self.effect(name, old, new), self.bounds[name]
                natural = natural.round() if self.X[name].dtype.kind == "i" else natural
                natural = natural.clip(np.minimum(low, now), np.maximum(high, now))
            final = pd.Series([plan.get(name, value) for plan, value in zip(plans, natural, strict=True)])
            cost += self.price(name, now, natural) + self.price(name, natural, final)
            if name in self.parents and name in self.direction:
                cost = np.where(self.direction[name] * (final - natural) < 0, np.inf, cost)
            new[name] = final.astype(self.X[name].dtype)
        return new, np.asarray(cost)

    def best(self, row, meets, max_levers, penalty):
        """The least cost plus penalty of any plan that `meets` accepts; infinite if there is none."""
        options = {name: self.options(name, row[name].iloc[0]) for name in self.allowed}
        plans = [
            dict(zip(names, values, strict=True))
            for size in range(max_levers + 1)
            for names in itertools.combinations(options, size)
            for values in itertools.product(*(options[name] for name in names))
        ]
        rows, cost = self.play(row, plans)
        return np.min(cost + penalty * np.array(list(map(len, plans))), where=meets(rows), initial=np.inf)
