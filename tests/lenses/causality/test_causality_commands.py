import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.stats.proportion import proportion_confint

import dissonance as dn
from dissonance.collect.responses import read_trials
from dissonance.lenses.causality.analysis import (
    PROBABILITIES,
    choose_epochs,
    compute_fingerprint,
    load_network,
    score_predictions,
)
from dissonance.lenses.causality.cnn import SmallCnn
from dissonance.lenses.causality.measures import LABEL_NAMES, Pair
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs
from dissonance.lenses.grid.api import load_grid

pytestmark = pytest.mark.filterwarnings(
    "ignore:The scores are on held-out generated pairs", "ignore:Left out 60 pairs, as copies"
)
CPU = torch.device("cpu")


def make_pairs(n):
    """Generate pairs whose ids contain their labels, as a user's might."""
    pairs = generate_pairs(n, np.random.default_rng(1))
    return [replace(p, id=f"label{p.label}-{i}", a=p.a[:300], b=p.b[:300]) for i, p in enumerate(pairs)]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "digits.csv"
    pixels = np.random.default_rng(0).integers(0, 256, (30, 783))
    np.savetxt(path, np.c_[np.arange(30) % 10, pixels, np.zeros(30)], "%d", ",")
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory, run, write_chalearn, digits):
    directory, pairs = tmp_path_factory.mktemp("study"), make_pairs(120)
    copies = [replace(pair.swap_variables(), id=f"copy-{pair.id}") for pair in pairs[:60]]
    path = write_chalearn(directory / "data", pairs + copies)
    stdout = run("causality", "study", directory / "study", path, "--mnist", digits, "--epochs", 1)
    assert "Left out 60 pairs, as copies" in stdout
    return dn.open_study(directory / "study"), {pair.id: pair for pair in pairs}


def test_architecture_matches_the_papers_appendix():
    shapes = [tuple(weight.shape) for name, weight in SmallCnn(3).named_parameters() if "weight" in name]
    assert shapes == [(32, 1, 4, 4), (32, 32, 4, 4), (128, 32 * 11 * 11), (3, 128)]
    assert choose_epochs(3990, 600_000, paper=True) == 359


@pytest.mark.slow  # It trains the real network until it beats chance.
def test_a_short_training_beats_chance_on_new_pairs(tmp_path):
    scores = dn.causality_train(tmp_path, generated=4500, epochs=2, device="cpu").scores
    assert list(scores["measure"]) == ["direction", "accuracy", "balanced accuracy"]
    assert (scores["value_low"] > scores["chance"]).all()


@pytest.mark.parametrize("paper", [False, True])
def test_training_is_deterministic_and_preserves_the_random_state(tmp_path, paper):
    before = torch.random.get_rng_state()
    runs = [
        dn.causality_train(tmp_path, generated=30, epochs=2, paper=paper, seed=seed, device="cpu").table
        for seed in (0, 0, 1)
    ]
    assert runs[0].equals(runs[1])
    assert not runs[0].equals(runs[2])
    assert torch.equal(before, torch.random.get_rng_state())


@pytest.mark.filterwarnings("ignore:Cannot tell for 1 pair", "ignore:Not scored. 2 pairs without a label")
def test_swapping_a_and_b_swaps_the_answer_exactly(tmp_path, tiny_network, write_chalearn, run):
    ramp = np.arange(50.0)
    pairs = [*make_pairs(45), Pair("same", ramp, ramp), Pair("flat", ramp, ramp * 0)]
    for name, inputs in (("ab", pairs), ("ba", [pair.swap_variables() for pair in pairs])):
        path = write_chalearn(tmp_path / name, inputs)
        stdout = run("causality", "predict", tiny_network[0], path, "--out", tmp_path / f"{name}.csv")
    ab, ba = (pd.read_csv(tmp_path / f"{name}.csv", index_col="id") for name in ("ab", "ba"))
    assert set(ab["label"]) == {1, -1, 0}
    np.testing.assert_array_equal(ab[["label", "direction"]], -ba[["label", "direction"]])
    np.testing.assert_array_equal(ab[PROBABILITIES], ba[["p_backward", "p_forward", "p_neither"]])
    np.testing.assert_allclose(ab[PROBABILITIES].sum(axis=1), 1, atol=1e-5)
    assert ab.loc[["same", "flat"], "label"].tolist() == [0, 0]
    assert ab.loc["flat", "note"] == "a variable is constant"
    assert "Cannot tell for 1 pair" in stdout
    assert re.search(r"Direction in both orientations is .* over 30 pairs; chance is 0\.50", stdout)


def test_scores_match_a_manual_calculation():
    table = pd.DataFrame(
        {
            "truth": [1, 1, -1, 0, 0, 0],
            "label": [1, 0, 1, 0, 0, 0],
            "direction": [1, 0, 1, 1, 1, 1],
            "weight": 1,
        }
    )
    scores = score_predictions(table).set_index("measure")
    assert scores["value"].tolist() == pytest.approx([1.5 / 3, 4 / 6, (0.5 + 0 + 1) / 3])
    assert scores["chance"].tolist() == pytest.approx([0.5, 0.5, 1 / 3])
    expected = proportion_confint(4, 6, method="wilson")
    assert scores.loc["accuracy", ["value_low", "value_high"]].tolist() == pytest.approx(expected)
    assert score_predictions(table.assign(weight=[3, 0, 1, 0, 0, 0]))["value"].tolist() == [0.75]


@pytest.mark.filterwarnings("ignore:Not scored.* that the network was trained on")
def test_pairs_that_were_trained_on_are_not_scored(tmp_path, write_chalearn):
    path = write_chalearn(tmp_path / "data", make_pairs(60))
    held_out = dn.causality_train(tmp_path / "network", path, epochs=1, device="cpu")
    repeated = dn.causality_predict(tmp_path / "network", path, device="cpu")
    assert (len(held_out.table), len(repeated.table)) == (6, 60)
    assert "Not scored: 54 pairs" in repeated.notices[0]
    pd.testing.assert_frame_equal(repeated.scores, held_out.scores)


@pytest.mark.filterwarnings("ignore:Not scored.* that the network was trained on")
def test_a_negated_copy_of_a_training_pair_is_not_a_test(tmp_path, write_chalearn):
    pairs = [pair for pair in make_pairs(60) if not any(pair.categorical)]
    held_out = dn.causality_train(tmp_path / "network", write_chalearn(tmp_path / "data", pairs), epochs=1)
    negated = write_chalearn(tmp_path / "negated", [replace(pair, a=-pair.a) for pair in pairs])
    repeated = dn.causality_predict(tmp_path / "network", negated)
    assert f"Not scored: {len(pairs) - len(held_out.table)} pairs" in repeated.notices[0]


@pytest.mark.filterwarnings("ignore:Not scored. 1 pair without a label")
def test_predicting_into_the_directory_of_pairs_with_some_labels(tmp_path, tiny_network, write_chalearn):
    first, *others = make_pairs(4)
    write_chalearn(tmp_path, [replace(first, label=None), *others])
    for _ in range(2):
        result = dn.causality_predict(tiny_network[0], tmp_path, tmp_path / "answers.csv")
        assert result.notices == [f"Not scored: 1 pair without a label: {first.id}."]


def test_a_defective_pair_is_not_scored(tmp_path, tiny_network, write_chalearn):
    pairs, ramp = make_pairs(9), np.arange(50.0)
    flat = [Pair(f"flat{n}", ramp, ramp * 0, label=0) for n in range(20)]
    unpadded = dn.causality_predict(tiny_network[0], write_chalearn(tmp_path / "alone", pairs))
    with pytest.warns(dn.DissonanceWarning, match="20 pairs"):
        padded = dn.causality_predict(tiny_network[0], write_chalearn(tmp_path / "padded", pairs + flat))
    pd.testing.assert_frame_equal(padded.scores, unpadded.scores)
    assert f"{(unpadded.table['label'] == 0).sum()} “None of them”, 20 that cannot be told" in repr(padded)


def test_shuffled_labels_seldom_score_above_chance(tiny_network):
    table, rng = tiny_network[1].table.head(90), np.random.default_rng(0)
    shuffled = (
        table.assign(truth=rng.permutation(table["truth"]), weight=rng.uniform(0.1, 1, 90))
        for _ in range(100)
    )
    scores = pd.concat(map(score_predictions, shuffled))
    assert (scores["value_low"] > scores["chance"]).groupby(scores["measure"]).mean().max() <= 0.05


def test_the_default_digits_are_not_called_mnist(tmp_path, study):
    with pytest.warns(dn.DissonanceWarning):
        result = dn.causality_study(tmp_path / "study", study[0].path.with_name("data"), epochs=1)
    assert result.grid.accuracy["machine"].tolist() == ["CE-all", "CE-9", "Digits-all", "Digits-9"]
    assert "scikit-learn's digits" in result.grid.notices[-1]


def test_invalid_inputs_are_rejected(tmp_path, tiny_network, write_chalearn):
    path = write_chalearn(tmp_path / "data", [replace(pair, label=None) for pair in make_pairs(3)])
    with pytest.raises(dn.DissonanceError, match="have no labels"):
        dn.causality_train(tmp_path / "network", path)
    with pytest.raises(dn.DissonanceError, match="is not a predictions file"):
        dn.causality_predict(tiny_network[0], path, path.with_name("publicinfo.csv"))
    with pytest.raises(dn.DissonanceError, match="contains no network"):
        dn.causality_predict(tmp_path, path)
    (tmp_path / "network.safetensors").write_bytes(b"rubbish")
    with pytest.raises(dn.DissonanceError, match="damaged"):
        dn.causality_predict(tmp_path, path)
    with pytest.raises(dn.DissonanceError, match=r"needs 23 .* 22 labelled 0 \(None of them\)\."):
        dn.causality_study(tmp_path / "study", write_chalearn(tmp_path / "few", make_pairs(68)))
    assert not (tmp_path / "study").exists()


def test_a_pair_and_its_label_may_be_data_frames(tiny_network, tmp_path):
    (pair,) = [p for p in make_pairs(9) if not any(p.categorical)][:1]
    table = pd.DataFrame({"height": pair.a, "warmth": pair.b})
    table.to_csv(tmp_path / "pair.csv", index=False)
    labels = pd.DataFrame({"id": ["pair"], "label": [1]})
    from_frame, read = (
        dn.causality_predict(tiny_network[0] / "network.safetensors", source, labels=labels).table
        for source in (table, tmp_path / "pair.csv")
    )
    assert from_frame.equals(read) and from_frame["truth"].tolist() == [1]


@pytest.mark.filterwarnings("ignore:Cannot tell for 1 pair")
def test_outputs_never_overwrite_unrelated_files(tiny_network, tmp_path):
    (user_file := tmp_path / "network.safetensors").write_bytes(b"mine")
    table = pd.DataFrame({"A": range(9), "B": range(9)})
    for call, message in (
        (lambda: dn.causality_train(tmp_path), "choose another --out"),
        (lambda: dn.causality_train(user_file), "is a file"),
        (lambda: dn.causality_train(tmp_path / "new", generated=10**7), "generated"),
        (lambda: dn.causality_study(tmp_path / "new", seed=-1), "seed"),
        (lambda: dn.causality_predict(tiny_network[0], table, tmp_path), "is a directory"),
        (lambda: dn.causality_predict(tiny_network[0], table, tmp_path / "x.xlsx"), r"\.csv"),
    ):
        with pytest.raises(dn.DissonanceError, match=message):
            call()
    assert list(tmp_path.iterdir()) == [user_file] and user_file.read_bytes() == b"mine"


def test_study_has_the_papers_design(study):
    study, pairs = study
    cells = Counter((stimulus.role, stimulus.set, stimulus.label) for stimulus in study.stimuli.values())
    expected = {("item", n, name): 4 for n in range(1, 6) for name in LABEL_NAMES.values()}
    assert cells == expected | {("example", None, name): 3 for name in LABEL_NAMES.values()}
    for stimulus in study.stimuli.values():
        assert stimulus.label == LABEL_NAMES[pairs[stimulus.source].label]
        assert "label" not in stimulus.id
    assert len({(int(s.id[5:]) % 3, s.label) for s in study.stimuli.values()}) == 9


def test_no_item_is_trained_on_or_a_neighbour(study):
    study, pairs = study
    seen = set(load_network(study.path / "network", CPU).recipe.seen)
    items = {compute_fingerprint(pairs[item.source]) for item in study.items.values()}
    assert (len(seen), len(items), seen & items) == (60, 60, set())
    neighbours = load_grid(study.path, study.image).neighbours
    assert not set(neighbours["neighbour"]) & set(study.items)
    assert set(neighbours.loc[neighbours["knowledge"] == "9", "neighbour"]) <= set(study.stimuli)


def test_the_four_machines_are_observers(study):
    study, _ = study
    trials = read_trials(study)
    assert Counter(trials["observer"]) == dict.fromkeys(["CE-all", "CE-9", "MNIST-all", "MNIST-9"], 60)
    assert set(trials["kind"]) == {"model"}
    for trial in trials.itertuples():
        assert (trial.truth, trial.set) == (study.items[trial.item].label, str(study.items[trial.item].set))


def test_the_stored_grid_reports_without_torch(study, tmp_path):
    script = (
        "import sys, dissonance as dn; from dissonance.lenses.grid.api import load_grid;"
        "study = dn.open_study(sys.argv[1]); load_grid(study.path, study.image).save(sys.argv[2]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, study[0].path, tmp_path], check=True)
    assert "MNIST-9" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_report_includes_simulated_people_and_machines(study, tmp_path, run):
    copy = shutil.copytree(study[0].path, tmp_path / "study")
    dn.simulate(copy, people=15)
    run("report", copy)
    pairs = pd.read_csv(copy / "report" / "pairs.csv")
    observers = set(pairs["observer_a"]) | set(pairs["observer_b"])
    assert len(observers) == 19
    assert {"CE-all", "MNIST-9"} < observers
    assert (copy / "report" / "figures" / "grid_map.png").is_file()
    page = (copy / "report" / "index.html").read_text(encoding="utf-8")
    assert page.count('class="question"') == 2 and "<dt>CE</dt>" in page and "<dt>MNIST</dt>" in page
    comparisons = pd.read_csv(copy / "report" / "judgment_comparisons.csv").itertuples()
    p_values = {frozenset((row.model_a, row.model_b)): row.accuracy_p_holm for row in comparisons}
    for row in pd.read_csv(copy / "report" / "grid_contrasts.csv").itertuples():
        assert p_values[frozenset((row.machine_a, row.machine_b))] == row.p_holm


def test_a_damaged_or_newer_grid_is_explained(study, tmp_path):
    copy = dn.open_study(shutil.copytree(study[0].path, tmp_path / "study"))
    for text, message in (('{"format": 2}', "newer"), ('{"format": 1, "tables": []}', "damaged")):
        (copy.path / "machines.json").write_text(text)
        with pytest.raises(dn.DissonanceError, match=message):
            load_grid(copy.path, copy.image)


def test_a_reused_network_must_not_be_trained_on_the_items(study, tmp_path):
    study, _ = study
    with pytest.raises(dn.DissonanceError, match="that the network was not trained on"):
        dn.causality_study(tmp_path / "s", study.path.with_name("data"), network=study.path / "network")


def test_an_interrupted_run_leaves_nothing(tmp_path, study, digits, monkeypatch):
    def interrupt(study):
        raise KeyboardInterrupt

    monkeypatch.setattr("dissonance.workflows.causality_study.prepare_study", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dn.causality_study(tmp_path / "study", study[0].path.with_name("data"), mnist=digits, epochs=1)
    assert not list(tmp_path.iterdir())
