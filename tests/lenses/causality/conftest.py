import numpy as np
import pytest

import dissonance as dn


@pytest.fixture(scope="session")
def tiny_network(tmp_path_factory):
    """A directory with a briefly trained network, and its held-out predictions."""
    directory = tmp_path_factory.mktemp("network")
    return directory, dn.causality_train(directory, generated=1200, epochs=2, device="cpu")


@pytest.fixture(scope="session")
def write_chalearn():
    """Write pairs, and their labels if they have them, as ChaLearn's files."""

    def write(directory, pairs):
        directory.mkdir(exist_ok=True)
        rows = [",".join([p.id, *(" ".join(map(repr, v.tolist())) for v in (p.a, p.b))]) for p in pairs]
        (directory / "pairs.csv").write_text("\n".join(["SampleID,A,B", *rows]))
        kinds = [",".join([p.id, *np.where(p.categorical, "Categorical", "Numerical")]) for p in pairs]
        (directory / "publicinfo.csv").write_text("\n".join(["SampleID,A type,B type", *kinds]))
        if targets := [f"{p.id},{p.label}" for p in pairs if p.label is not None]:
            (directory / "target.csv").write_text("\n".join(["SampleID,Target", *targets]))
        return directory / "pairs.csv"

    return write
