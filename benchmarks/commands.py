"""Every command and Python call, on a small and a large input, with start-up and peak memory.

Photos are crops of scikit-image's, at 448×336; people are simulated. `--scale` runs only `init` and `report`,
on 300 and 3,000 images. `serve` is in server_load.py.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import choix
import numpy as np
import pandas as pd
from concepts import write_dataset
from judgments import simulate as simulated_trials
from measurement import DISSONANCE, measure_call, measure_process
from PIL import Image
from skimage import data

import dissonance as dn

MODEL = "resnet18.a1_in1k"
STEPS = {
    "init": ("init s photos", "init_study('s', 'photos')"),
    "import maps": ("import s a --kind model", "import_data('s', 'a', kind='model')"),
    "simulate": ("simulate s", "simulate('s')"),
    "status": ("status s", "study_status('s')"),
    "export": ("export s", "export_study('s')"),
    "bonus": ("bonus s", None),
    "rescore": ("rescore s", None),
    "backup": ("backup s s.zip", None),
    "restore": ("restore s.zip copy", None),
    "import table": (
        "import s selections.csv --simulated",
        "import_data('s', 'selections.csv', simulated=True)",
    ),
    "report": ("report s", "analyse_study('s').save('s/report')"),
    "explain": (f"explain few --model {MODEL}", f"explain_study('few', '{MODEL}')"),
    "concepts": (
        f"concepts scenes --model {MODEL} --out c",
        f"concepts('scenes', '{MODEL}', cache='c/cache').save('c')",
    ),
    "judgments": ("judgments trials.csv --out j", "judgments('trials.csv').save('j')"),
    "grid": (
        f"grid photos --model {MODEL} --examples 1 --out g",
        f"knowledge_grid('photos', ['{MODEL}'], examples=1).save('g')",
    ),
    "causality train": (
        "causality train --out n --generated {n}0 --epochs 1",
        "causality_train('n', generated={n}0, epochs=1)",
    ),
    "causality predict": (
        "causality predict n pairs --out p.csv",
        "causality_predict('n', 'pairs', 'p.csv')",
    ),
    "causality study": ("causality study cs --network n", "causality_study('cs', network='n')"),
}


def write_photos(directory, n):
    rng, sources = np.random.default_rng(0), [data.astronaut(), data.cat(), data.coffee(), data.rocket()]
    for i in range(n):
        top, left = rng.integers(0, 60, 2)
        (class_directory := directory / f"kind{i // 6}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(sources[i % 4][top : top + 240, left : left + 320]).resize((448, 336)).save(
            class_directory / f"{i}.jpg"
        )


def write_study_inputs(directory, n):
    rng, selections, recognitions = np.random.default_rng(0), [], []
    write_photos(directory / "photos", n)
    for i in range(n):
        for model in "abc":
            (directory / model).mkdir(exist_ok=True)
            np.save(directory / model / f"{i}.npy", rng.normal(0.3, 1, (6, 8)))
        worth = rng.normal(0, 1.5, 50)
        for k in range(5):
            person, clicks = f"{i // 25}-{k}", np.argsort(-worth - rng.gumbel(size=50))[: rng.integers(8, 26)]
            selections += [(person, i, rank, segment) for rank, segment in enumerate(clicks, 1)]
            recognitions += [(o + person, i, o, 1 + rng.poisson(9)) for o in ("human", "a", "b", "c")]
    pd.DataFrame(selections, columns=["participant", "image", "rank", "segment"]).to_csv(
        directory / "selections.csv"
    )
    pd.DataFrame(recognitions, columns=["participant", "image", "ordering", "segments"]).to_csv(
        directory / "guesses.csv"
    )


def write_other_inputs(directory, n):
    """A thirtieth as many images for `explain` and `concepts`, n people's trials, and n pairs."""
    write_photos(directory / "some", n // 30)
    dn.init_study(directory / "few", directory / "some", label_with=MODEL)
    write_dataset(directory / "scenes", n // 30)
    simulated_trials(n, 200).to_csv(directory / "trials.csv", index=False)
    (directory / "pairs").mkdir()
    for i, pair in enumerate(np.random.default_rng(0).normal(size=(n, 500, 2)).cumsum(axis=2)):
        np.savetxt(directory / f"pairs/{i}.csv", pair, delimiter=",")


def format_cost(seconds, gigabytes):
    return f"{seconds:.2f} s, {gigabytes:.2f} GB"


def measure_workflows():
    table = {"--help": {"command, 30": format_cost(*measure_process(*DISSONANCE, "--help"))}}
    for interface, n in [(interface, n) for interface in ("command", "Python") for n in (30, 300)]:
        with tempfile.TemporaryDirectory() as directory:
            write_study_inputs(Path(directory), n)
            write_other_inputs(Path(directory), n)
            for name, (command, call) in STEPS.items():
                if interface == "command":
                    line = [*DISSONANCE, *command.format(n=n).split()]
                elif call:
                    line = [sys.executable, "-c", f"import dissonance as dn; dn.{call.format(n=n)}"]
                else:
                    continue
                table.setdefault(name, {})[f"{interface}, {n}"] = format_cost(
                    *measure_process(*line, cwd=directory)
                )
    print(pd.DataFrame(table).T.fillna("").to_string())


def measure_functions():
    rng, model, table = np.random.default_rng(0), dn.load_model(MODEL), {}
    for size, n, side in (("small", 30, 224), ("large", 3000, 2000)):
        with tempfile.TemporaryDirectory() as directory:
            Image.fromarray(data.astronaut()).resize((side, side)).save(file := Path(directory, "photo.jpg"))
            image = dn.read_image(file)
            rankings = [rng.permutation(50)[:17].tolist() for _ in range(n)]
            guesses = pd.DataFrame(
                {"image": np.arange(20 * n) // 20, "ordering": list("abcd") * 5 * n, "segments": 9}
            )
            calls = {
                dn.read_image: [file],
                dn.segment: [image],
                dn.load_model: [MODEL],
                dn.explain: [model, image, dn.segment(image)],
                dn.deconvolve: [model, image, "layer3"],
                dn.plackett_luce: [rankings, 50],
                dn.rbo: [rng.permutation(n).tolist(), rng.permutation(n).tolist()],
                dn.image_difficulty: [guesses, 50],
                dn.explicit_dissonance: [guesses, 50],
                dn.error_consistency: rng.random((2, 100 * n)) < 0.7,
            }
            for call, arguments in calls.items():
                seconds = min(measure_call(lambda c=call, a=arguments: c(*a))[0] for _ in range(2))
                table.setdefault(call.__name__, {})[size] = f"{1000 * seconds:,.1f} ms"
    print(pd.DataFrame(table).T.to_string())


def compare_with_choix():
    rng = np.random.default_rng(0)
    worths = rng.normal(0, 1.5, (300, 50))
    images = [
        [np.argsort(-w - rng.gumbel(size=50))[: rng.integers(8, 26)].tolist() for _ in range(5)]
        for w in worths
    ]
    choices = [
        [(s, sorted({*range(50)} - {*r[: k + 1]})) for r in lists for k, s in enumerate(r)]
        for lists in images
    ]
    seconds, actual = measure_call(lambda: [dn.plackett_luce(lists, 50) for lists in images])
    peer_seconds, expected = measure_call(lambda: [choix.opt_top1(50, c, alpha=0.1) for c in choices])
    gap = np.abs(np.subtract(actual, expected)).max()
    speedup = peer_seconds / seconds
    print(f"300 images' rankings: {seconds:.2f} s, {speedup:.0f} times faster than choix, within {gap:.0e}")


def measure_scaling():
    for n in (300, 3000):
        with tempfile.TemporaryDirectory() as directory:
            write_study_inputs(Path(directory), n)
            print(
                f"init, {n} images:",
                format_cost(*measure_process(*DISSONANCE, "init", "s", "photos", cwd=directory)),
                flush=True,
            )
            for name in ("a", "b", "c", "selections.csv", "guesses.csv"):
                kind = "human" if name.endswith(".csv") else "model"
                dn.import_data(Path(directory, "s"), Path(directory, name), kind=kind, simulated=True)
            cost, size = (
                measure_process(*DISSONANCE, "report", "s", cwd=directory),
                Path(directory, "s/report/index.html").stat().st_size,
            )
            print(f"report, {n} images: {format_cost(*cost)}; a page of {size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true")
    for part in (
        [measure_scaling]
        if parser.parse_args().scale
        else [compare_with_choix, measure_functions, measure_workflows]
    ):
        part()
