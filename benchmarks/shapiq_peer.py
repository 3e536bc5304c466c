"""Runs shapiq's estimators, in their own Python, on a game that `explain.py` evaluates through a pipe."""

import json
import os
import sys
import warnings

import numpy as np
from shapiq.approximator import LeverageSHAP, OddSHAP, PolySHAP, RegressionMSR

ESTIMATORS = {
    "OddSHAP": lambda n, budget, seed: OddSHAP(n, random_state=seed),
    # With XGBoost 3.5, its default proxy gives values that do not even sum to the game's.
    "Regression MSR": lambda n, budget, seed: RegressionMSR(
        n, "SV", proxy_model="lightgbm", random_state=seed
    ),
    "LeverageSHAP": lambda n, budget, seed: LeverageSHAP(n, random_state=seed),
    # Its default, all pairs of 50 players, has more terms than these budgets have passes.
    "PolySHAP": lambda n, budget, seed: PolySHAP(
        n, max_terms=max(budget // 4, n + 1), pairing_trick=True, random_state=seed
    ),
}

pipe = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # Whatever the libraries print stays out of the pipe.
warnings.simplefilter("ignore")


def game(coalitions):
    print(json.dumps({"coalitions": np.atleast_2d(coalitions).tolist()}), file=pipe, flush=True)
    return np.array(json.loads(sys.stdin.readline()))


for line in sys.stdin:
    name, n, budget, seed = json.loads(line)
    result = ESTIMATORS[name](n, budget, seed).approximate(budget=budget, game=game)
    print(json.dumps({"values": [float(result[(i,)]) for i in range(n)]}), file=pipe, flush=True)
