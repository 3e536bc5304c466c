"""The time that `dn.explain`, shap and shapiq take to reach the same error, fitting included.

The error to reach is that of shap's KernelExplainer with 1,000 samples and `l1_reg=False`, timed on eager
PyTorch at its best batch size. shapiq is given Dissonance's own fp32 engine. Budgets double until the error
is passed, and the time at that error is read off the last two on log axes.
Models are made ready beforehand.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import shap
import torch
from matplotlib.figure import Figure
from measurement import install_peer, measure_call, measure_process
from shapley_cases import FILL, Remembered, load_cases

import dissonance as dn
from dissonance.io.images import make_fill_image
from dissonance.report.charts import HUMAN, INK, use_chart_style

SHAPIQ = ("OddSHAP", "Regression MSR", "LeverageSHAP", "PolySHAP")
FIRST_SHAPIQ_BUDGET = 500


def run_kernel_shap(game, n, seed):
    np.random.seed(seed)  # noqa: NPY002 (shap draws from the global generator)
    explainer = shap.KernelExplainer(game, np.zeros((1, n)))
    return explainer.shap_values(np.ones(n), nsamples=1000, l1_reg=False, silent=True)


def time_shap(case):
    visible, hidden = (
        torch.tensor(case.model.prepare(image)) for image in (case.image, make_fill_image(case.image, FILL))
    )
    segments, n = torch.tensor(case.segments).long(), len(case.exact)

    @torch.inference_mode()
    def game(coalitions, batch_size):
        batches = torch.tensor(coalitions).bool().split(batch_size)
        logits = torch.cat(
            [case.model.module(torch.where(b[:, segments][:, None], visible, hidden)) for b in batches]
        )
        return (logits[:, case.label] - logits.mean(dim=1)).numpy()

    game(np.ones((8, n)), 8)
    best = min((1, 2, 4, 8, 16, 32), key=lambda size: measure_call(lambda: game(np.ones((32, n)), size))[0])
    return measure_call(lambda: run_kernel_shap(lambda coalitions: game(coalitions, best), n, 0))[0]


@contextmanager
def run_shapiq(python):
    """A function that runs one of shapiq's estimators, and gives its values and its own seconds, or None."""
    requirements = ["shapiq", "lightgbm"]
    line = [install_peer("shapiq", requirements, python), Path(__file__).with_name("shapiq_peer.py")]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(message):
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def approximate(name, game, n, budget, seed):
            game.passes = game.seconds = 0
            start, reply = time.perf_counter(), ask([name, n, budget, seed])
            while "coalitions" in reply:
                reply = ask(game(reply["coalitions"]).tolist())
            return np.array(reply["values"]), time.perf_counter() - start - game.seconds

        for name in SHAPIQ:  # Imports and first calls are not timed.
            reply = ask([name, 6, 30, 0])
            while "coalitions" in reply:
                reply = ask(np.sin(np.sum(reply["coalitions"], axis=1)).tolist())
        yield approximate


def sweep_budgets(case, attempt, budget, target, seeds, timeout_seconds):
    """(passes, seconds, error) at doubling budgets, until the error is under the target or time is up."""
    points = []
    while len(points) < 2 or points[-1][2] > target:
        seconds, values = zip(*(attempt(budget, seed) for seed in range(seeds)), strict=True)
        points.append((budget, np.mean(seconds), compute_rms(case, values)))
        budget *= 2
        if points[-1][1] > timeout_seconds:
            break
    return points


def compute_rms(case, estimates):
    return np.sqrt(max(np.mean([case.compute_squared_error(values) for values in estimates]), 1e-4))


def interpolate_at_error(points, target):
    """The passes and seconds at the target, or NaN if the ladder ended above it."""
    if len(points) < 2 or points[-1][2] > target:
        return np.nan, np.nan
    before, after = np.log(points[-2:])
    return np.exp(after + (before - after) * (np.log(target) - after[2]) / (before[2] - after[2]))[:2]


def measure(case, approximate, estimators, seeds):
    n, game = len(case.exact), Remembered(case)
    target = compute_rms(case, [run_kernel_shap(game, n, seed) for seed in range(seeds)])
    curves = {"shap": [(1000, time_shap(case), target)]}
    timeout_seconds = 1.5 * curves["shap"][0][1]

    def run_dissonance(budget, seed):
        return measure_call(
            lambda: (
                dn.explain(case.model, case.image, case.segments, case.label, budget=budget, seed=seed).values
            )
        )

    run_dissonance(64, 0)
    curves["Dissonance"] = sweep_budgets(case, run_dissonance, 128, target, seeds, timeout_seconds)
    a_pass = measure_call(lambda: game.game(np.ones((64, n), bool)))[0] / 64
    for name in estimators:

        def run_peer(budget, seed, name=name):
            values, seconds = approximate(name, game, n, budget, seed)
            return seconds + game.passes * a_pass, values

        curves[name] = sweep_budgets(case, run_peer, FIRST_SHAPIQ_BUDGET, target, 1, timeout_seconds)
    passes, seconds = interpolate_at_error(curves["Dissonance"], target)
    row = {"model": case.model.name.split(".")[0], "photo": case.photo, "error": target, "passes": passes}
    row |= {"seconds": seconds, "shap": curves["shap"][0][1] / seconds}
    return row | {
        name: interpolate_at_error(curves[name], target)[1] / seconds for name in estimators
    }, curves


def with_defaults(case):
    seconds, result = measure_call(lambda: dn.explain(case.model, case.image, case.segments, case.label))
    reach = 1.96 * np.sqrt(result.errors**2 + case.variance / len(case.exact))
    return {
        "passes": result.evaluations,
        "seconds": seconds,
        "error": compute_rms(case, [result.values]),
        "estimated": result.relative_error,
        "covered": np.mean(np.abs(result.values - case.exact) <= reach),
    }


@use_chart_style
def plot(panels):
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(8, 2.6 * rows + 0.4))
    grid = figure.subplots(rows, 3, sharey=True, squeeze=False)
    for axes, (model, curves) in zip(grid.flat, panels.items(), strict=False):
        for name, points in curves.items():
            look = {
                "Dissonance": {"color": HUMAN, "lw": 2.5},
                "shap": {"color": INK, "ls": "", "marker": "s"},
            }
            axes.loglog(
                *np.transpose(points)[1:], **{"marker": "o", "ms": 4, "label": name} | look.get(name, {})
            )
        axes.axhline(curves["shap"][0][2], color=INK, lw=0.6, ls=":")
        axes.set(title=model, xlabel="Seconds", xlim=(0.2, 200))
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
        axes.set_yticks([0.1, 0.2, 0.4, 0.8], ["0.1", "0.2", "0.4", "0.8"])
        axes.minorticks_off()
    figure.supylabel("Relative error")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose model or photo has this in its name")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--shapiq", metavar="PYTHON", help="also time shapiq, which needs Python 3.12 or newer"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    rows, defaults, panels = [], [], {}
    with run_shapiq(options.shapiq) if options.shapiq else nullcontext() as approximate:
        for case in load_cases(options.only):
            row, curves = measure(case, approximate, SHAPIQ if approximate else (), options.seeds)
            print(
                row["model"],
                row["photo"],
                {name: np.round(points, 3).tolist() for name, points in curves.items()},
                flush=True,
            )
            rows.append(row)
            defaults.append({"model": row["model"], "photo": row["photo"]} | with_defaults(case))
            panels.setdefault(row["model"], curves)
    print("\nDissonance's passes and seconds to shap's error, and how many times as long each peer takes:")
    print(pd.DataFrame(rows).round(2).to_string(index=False))
    print("\nWith default settings, and the share of reference values within the 95% intervals:")
    print(pd.DataFrame(defaults).round(2).to_string(index=False))
    if options.plot:
        plot(panels).savefig(options.plot, dpi=130)
    script = (
        "import dissonance as dn, skimage.data as d; "
        "dn.explain('resnet50.a1_in1k', d.cat(), dn.segment(d.cat()))"
    )
    print(
        f"Peak memory, ResNet-50, default settings: {measure_process(sys.executable, '-c', script)[1]:.2f} GB"
    )


if __name__ == "__main__":
    main()
