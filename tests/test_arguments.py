from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pytest

from dissonance import DissonanceError
from dissonance.arguments import Count, validate_arguments
from dissonance.io.files import PathLike


@validate_arguments
def run_job(
    table: PathLike | pd.DataFrame,
    n: Count | None = None,
    mode: Literal["a", "b"] = "a",
    x: "Path | None" = None,
    names: dict[str, str] | None = None,
):
    return table, n, mode, x


def test_valid_arguments_pass_and_numpy_scalars_are_converted():
    table = pd.DataFrame()
    assert run_job(table)[0] is table
    assert repr(run_job(Path("p"), np.int64(3), x=1)) == repr((Path("p"), 3, "a", 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), r"table=\{\}: .*string.*Path.*DataFrame"),
        (("p", 1.5), r"n=1\.5: .*integer"),
        (("p", 0), "n=0: .*greater than or equal to 1"),
        (("p", 1, "c"), "mode='c': .*'a' or 'b'"),
        (("p", 1, "a", None, {"observer": 3}), r"names=\{'observer': 3\}: .*string"),
    ],
)
def test_error_names_the_invalid_argument(arguments, message):
    with pytest.raises(DissonanceError, match=message):
        run_job(*arguments)
