import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from browser_participant import LAPTOP, PHONE, SHORTEN_TIMERS, BrowserParticipant
from prerequisites import skip_for_missing_prerequisite
from server_helpers import find_free_port, wait_until

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path a; uwsgi_temp_path b; scgi_temp_path c;
  {server}
}}
"""


def find_program(name, *directories):
    path = shutil.which(name, path=os.pathsep.join([*map(str, directories), os.environ["PATH"]]))
    if not path:
        skip_for_missing_prerequisite(f"needs {name} to be installed")
    return Path(path).resolve()


class Postgres:
    """A temporary cluster. PostgreSQL cannot run as root, so root runs it as the user `nobody`."""

    def __init__(self, directory):
        self.bin = find_program(
            "initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        ).parent
        self.directory, self.port, self.used_count = directory, find_free_port(), 0
        self.user = "nobody" if os.name == "posix" and os.geteuid() == 0 else None
        if self.user:
            shutil.chown(directory, self.user)
        self.run("initdb", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale", "--no-sync")

    def run(self, name, *arguments):
        line = [self.bin / name, "-D", self.directory / "data", *arguments]
        subprocess.run(line, user=self.user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self.run("pg_ctl", "start", "-w", "-l", self.directory / "log", "-o", options)

    def kill(self):
        self.run("pg_ctl", "stop", "-w", "-m", "immediate")

    def create_database(self):
        """Return the URL of an empty database. Tests reuse them, since each has hundreds of files."""
        import psycopg

        self.used_count += 1
        name, address = f"study_{self.used_count}", f"postgresql://test@127.0.0.1:{self.port}"
        with psycopg.connect(f"{address}/postgres", autocommit=True) as connection:
            if not connection.execute("SELECT FROM pg_database WHERE datname = %s", [name]).rowcount:
                connection.execute(f"CREATE DATABASE {name}")
        with psycopg.connect(f"{address}/{name}") as connection:
            connection.execute("SET lock_timeout = '30s'; DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return f"{address}/{name}"


@pytest.fixture(scope="session")
def postgres_cluster():
    with tempfile.TemporaryDirectory() as directory:
        cluster = Postgres(Path(directory))
        cluster.start()
        yield cluster
        cluster.kill()


@pytest.fixture
def postgres(postgres_cluster):
    postgres_cluster.used_count = 0
    return postgres_cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """The `database` setting, once for each kind."""
    return "" if request.param == "sqlite" else request.getfixturevalue("postgres").create_database()


@pytest.fixture
def nginx(tmp_path, monkeypatch):
    """A function that proxies `upstream` with the manual's server block over HTTPS, and returns its URL."""
    binary, processes = find_program("nginx", "/usr/sbin"), []
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout privkey.pem -out fullchain.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([find_program("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "fullchain.pem"))
    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")

    def start_proxy(upstream):
        port = find_free_port()
        server = (
            re.search(r"^server \{.*?^\}", manual, re.DOTALL | re.MULTILINE)[0]
            .replace("listen 443", f"listen 127.0.0.1:{port}")
            .replace("/etc/letsencrypt/live/lab.example.org/", "")
            .replace("http://127.0.0.1:8000/", upstream)
        )
        (tmp_path / "nginx.conf").write_text(NGINX.format(server=server))
        processes.append(psutil.Popen([binary, "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf"]))
        wait_until(lambda: any(item.laddr.port == port for item in psutil.net_connections() if item.laddr))
        return f"https://127.0.0.1:{port}/pictures/"

    yield start_proxy
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture(scope="session")
def chromium_path():
    """The full browser, which has the content settings that its headless shell lacks."""
    installed = filter(shutil.which, ["chromium-browser", "google-chrome"])
    return find_program(next(installed, "chromium"))


@pytest.fixture(scope="module")
def browser(chromium_path):
    """Chromium's headless shell if it is installed: it opens a page in a third of the CPU time."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium-headless-shell") or chromium_path
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def create_participant(browser):
    """A factory of `BrowserParticipant`s. A JavaScript error on any of their pages fails the test."""
    contexts, errors = [], []

    def open_page(device="mouse", audit=False, context=None, real_time=False):
        if not context:
            contexts.append(
                context := browser.new_context(
                    ignore_https_errors=True, **PHONE if device == "touch" else LAPTOP
                )
            )
        page = context.new_page()
        if not real_time:
            page.add_init_script(SHORTEN_TIMERS)
        page.on("pageerror", lambda error: errors.append(error))
        return BrowserParticipant(page, device, audit)

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def study_path(tmp_path):
    return tmp_path / "study"
