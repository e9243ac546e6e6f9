"""`tabular.train` against default LightGBM and CatBoost and a linear model, on public tables.

Name tables to run only those. The metric is the held-out log-loss or RMSE.
"""

import sys
import time
import warnings

import catboost
import jax
import lightgbm
import numpy as np
from sklearn import compose, impute, linear_model, metrics, pipeline, preprocessing

import jaxnn
from experiments.tables import data as tables_data


def ours(train, test, label, has_classes):
    table = jaxnn.read_table(train, label=label, target="class" if has_classes else "number")
    saved = jaxnn.tabular.train(table, key=jax.random.key(0))
    new = jaxnn.read_table(test, schema=saved.schema)
    results = jaxnn.tabular.evaluate(saved, new)
    if has_classes:
        return results["loss"], None
    return results["root_mean_squared_error"], intervals(saved, new)


def intervals(saved, new):
    """The fraction of rows within their 90% interval, and the finite ones' width over a constant.

    The constant width is the least that covers as many of these very rows.
    """
    (low, high), y = jaxnn.tabular.interval(saved, new).T, new.y[:, 0]
    covered = np.mean((low <= y) & (y <= high))
    constant = 2 * np.quantile(abs(jaxnn.tabular.predict(saved, new) - y), covered)
    return covered, np.mean((high - low)[np.isfinite(high)]) / constant


def peers(train, test, label, has_classes):
    x, new = train.drop(columns=label), test.drop(columns=label)
    text = list(x.select_dtypes("category"))
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    encoder = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), text), remainder=numbers
    )
    kind = "Classifier" if has_classes else "Regressor"
    linear = linear_model.LogisticRegression(max_iter=2000) if has_classes else linear_model.Ridge()
    quiet = {"verbose": 0, "allow_writing_files": False}
    models = (
        getattr(lightgbm, f"LGBM{kind}")(verbose=-1),
        pipeline.make_pipeline(encoder, linear),
        getattr(catboost, f"CatBoost{kind}")(cat_features=text, **quiet),
    )
    for model in models:
        if model is models[-1]:  # It takes no missing category.
            x, new = (own.assign(**{c: own[c].cat.codes for c in text}) for own in (x, new))
        model.fit(x, np.asarray(train[label]))
        if has_classes:
            yield metrics.log_loss(np.asarray(test[label]), model.predict_proba(new))
        else:
            yield metrics.root_mean_squared_error(test[label], model.predict(new))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Table | Rows | jaxnn | LightGBM | Linear | CatBoost | jaxnn s |\n" + "|---" * 7 + "|")
    every_interval = {}
    for group in (tables_data.TUNED_ON, tables_data.OTHERS):
        rows = []
        for entry in (own for own in group if own[1] in sys.argv or not sys.argv[1:]):
            data, start = (*tables_data.load(*entry), *entry[2:4]), time.perf_counter()
            (found, bounds), seconds = ours(*data), time.perf_counter() - start
            every_interval |= {entry[1]: bounds} if bounds else {}
            rows.append([found, *peers(*data)])
            cells = " | ".join(f"{own:.4g}" if own < 1e4 else f"{own:.0f}" for own in rows[-1])
            print(f"| {entry[1]} | {len(data[0]):,} | {cells} | {seconds:.0f} |", flush=True)
        if rows:
            found, boosted, linear, cat = np.array(rows).T
            for name, other in (("LightGBM", boosted), ("CatBoost", cat)):
                print(f"Ahead of {name} on {(found < other).sum()} of {len(rows)}.")
            for name, other in (
                ("the better of LightGBM and linear", np.minimum(boosted, linear)),
                ("CatBoost", cat),
            ):
                print(f"Geometric mean against {name}: {np.exp(np.log(found / other).mean()):.3f}")
    for name, (covered, width) in every_interval.items():
        print(f"{name}: 90% intervals cover {covered:.1%}, at {width:.2f} of a constant width.")
