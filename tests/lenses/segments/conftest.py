import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study

import dissonance as dn


@pytest.fixture(scope="module")
def simulated_study(tmp_path_factory):
    """A study of simulated people. "aligned" follows them and is recognised soonest; "noise" is random."""
    directory, rng = tmp_path_factory.mktemp("simulated"), np.random.default_rng(0)
    study = create_grid_study(
        directory / "study",
        ("kite", "tea$pot_$ & co"),
        per_class=12,
        rows=4,
        columns=5,
        title="<script>x</script>",
    )
    selections, recognitions = [], []
    for model in ("aligned", "noise"):
        (directory / model).mkdir()
    for index, image in enumerate(study.items):
        truth = rng.normal(size=20)
        np.save(directory / "aligned" / f"{image}.npy", (truth + rng.normal(0, 0.5, 20)).reshape(4, 5))
        np.save(directory / "noise" / f"{image}.npy", rng.normal(size=(4, 5)))
        for person in range(5):
            clicks = np.argsort(-truth + rng.normal(0, 0.7, 20))[: rng.integers(3, 9)]
            selections += [(f"s{person}", image, rank, segment) for rank, segment in enumerate(clicks, 1)]
            for ordering, mean in {"HUMAN": 5, "aligned": 3, "noise": 8}.items():
                segment_count = 1 + rng.poisson(mean + 9 * (index % 4 == 0))
                recognitions.append(
                    (
                        f"{ordering}{person}",
                        image,
                        ordering,
                        segment_count if segment_count < 18 else None,
                        rng.integers(1, 6),
                    )
                )
    for model in ("aligned", "noise"):
        dn.import_data(study, directory / model, kind="model")
    dn.import_data(
        study, pd.DataFrame(selections, columns=["participant", "image", "rank", "segment"]), simulated=True
    )
    with pytest.warns(dn.DissonanceWarning, match="count as never recognised"):
        dn.import_data(
            study,
            pd.DataFrame(recognitions, columns=["participant", "image", "ordering", "segments", "rating"]),
            simulated=True,
        )
    return study
