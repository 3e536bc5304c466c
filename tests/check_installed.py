"""Use an installed Dissonance outside the checkout: the demo, the server and each lens.

Run it with the Python of an environment that has the package and its declared dependencies alone, as
`make check-wheel` does. It is a script, since such an environment has no pytest.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import httpx
from synthetic_scenes import write_synthetic_dataset

import dissonance

SOURCE = Path(__file__).resolve().parents[1] / "src" / "dissonance"
INSTALLED = Path(dissonance.__file__).resolve().parent
COMMAND = Path(sysconfig.get_path("scripts"), "dissonance")
MODEL = "resnet18.a1_in1k"


def run(*arguments):
    print("dissonance", *arguments, flush=True)
    process = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, errors="replace")
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stdout + process.stderr
    return process.stdout


def check_report(directory):
    assert "<h2>Methods</h2>" in Path(directory, "index.html").read_text(encoding="utf-8")
    assert json.loads(Path(directory, "summary.json").read_bytes())["findings"]
    assert any(Path(directory, "figures").iterdir())


def check_every_file_ships():
    assert INSTALLED != SOURCE, "This environment runs the checkout, not an installed copy."
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("[!.]*.*") if path.suffix != ".pyc"]
    missing = [file for file in files if not (INSTALLED / file).is_file()]
    assert len(files) > 100 and not missing, missing


def check_server(study):
    print("dissonance serve", study, flush=True)
    line = [sys.executable, "-m", "dissonance", "serve", study, "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            url = server.stdout.readline().split()[1]
            transport = httpx.HTTPTransport(retries=6)
            with httpx.Client(base_url=url, transport=transport, timeout=60, trust_env=False) as client:
                for file in (SOURCE / "collect" / "server" / "static").iterdir():
                    page = {"index.html": "", "dashboard.html": "dashboard"}.get(file.name)
                    served = client.get(f"static/{file.name}" if page is None else page).raise_for_status()
                    assert (
                        served.content
                        == (INSTALLED / "collect" / "server" / "static" / file.name).read_bytes()
                    )
                assert client.post("api/join", json={"query": {}}).raise_for_status().json()["token"]
        finally:
            server.terminate()


def check_lenses():
    run("demo", "démo 1")
    check_report("démo 1/report")
    check_report("démo 1/scorecard")
    run("backup", "démo 1", "copie été.zip")
    run("restore", "copie été.zip", "démo 2")
    run("export", "démo 2")
    assert Path("démo 2/export/selections.csv").is_file()
    check_server("démo 1")  # Last, since exports leave simulated people out once someone has joined.

    write_synthetic_dataset(Path("scènes peintes"), scenes=("forêt", "salle de bain"), per_scene=2)
    run("concepts", "scènes peintes", "--model", MODEL, "--layer", "layer1", "--out", "concepts é")
    check_report("concepts é")

    run("causality", "study", "étude 3", "--generated", "600", "--epochs", "1")
    run("simulate", "étude 3", "--people", "8")
    run("report", "étude 3")
    check_report("étude 3/report")
    run("export", "étude 3")
    run("judgments", "étude 3/export/trials.csv", "--out", "jugements é")
    check_report("jugements é")


if __name__ == "__main__":
    check_every_file_ships()
    with tempfile.TemporaryDirectory(prefix="données de test ") as scratch:
        os.environ["DISSONANCE_CACHE"] = str(Path(scratch, "cache é"))
        os.chdir(scratch)
        try:
            check_lenses()
        finally:
            os.chdir(SOURCE)  # Windows cannot remove a working directory.
    print("The installed package works.")
