import json
import os
import time

from dissonance.io.cache import RETENTION_DAYS, Cache, open_user_cache


def test_a_missing_or_corrupt_entry_reads_as_none(tmp_path):
    cache = Cache(tmp_path / "new")
    assert cache.read("key", json.loads) is None
    cache.write("key", "[1, 2]")
    assert cache.read("key", json.loads) == [1, 2]
    (cache.directory / "key").write_bytes(b"[1,")
    assert cache.read("key", json.loads) is None


def test_only_expired_cache_entries_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path))
    cache = open_user_cache("concepts")
    (tmp_path / "concepts").mkdir()
    paths = [cache.directory / "used", cache.directory / "unused", tmp_path / "concepts/thesis.tex"]
    cache.directory.mkdir()
    for path in paths:
        path.write_text("1")
        os.utime(path, (0, time.time() - (RETENTION_DAYS + 1) * 24 * 3600))
    assert cache.read("used", int) == 1
    open_user_cache("concepts")
    assert [path.exists() for path in paths] == [True, False, True]
