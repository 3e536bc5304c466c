"""The scorecard's published files, from the real data."""

import hashlib
import shutil

from dissonance.scorecards.answers import list_answer_files
from dissonance.scorecards.registry import DATASETS

_SOURCE_DIRECTORIES = {
    "edges": ("stimuli/edge", "trials/edge"),
    "silhouettes": ("stimuli/silhouette", "trials/silhouette"),
    "outlines": ("outlines",),
    "objects": ("objects",),
    "materials": ("materials",),
}


def copy_published_files(data, names, directory):
    """Copy the data sets `names` from `data`, finding each file by its checksum, which tests those too."""
    for name in names:
        paths_by_id = {}
        for path in (path for source in _SOURCE_DIRECTORIES[name] for path in (data / source).rglob("*.*")):
            content = path.read_bytes()
            paths_by_id[hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()] = path
        answers = [file for file in list_answer_files(name).values() if file.object_id in paths_by_id]
        for file in DATASETS[name].files + answers:
            file.get_path(directory).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(paths_by_id[file.object_id], file.get_path(directory))
    return directory
