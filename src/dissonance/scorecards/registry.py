"""The scorecard's data sets. To add one, declare it here and list its files in `checksums/<name>.csv`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from string import digits

from scipy.io import loadmat

from dissonance.errors import DissonanceError, format_list
from dissonance.io.cache import open_user_cache
from dissonance.io.class_groups import IMAGENET_GROUPS
from dissonance.io.images import read_image_size
from dissonance.io.text import normalize_name
from dissonance.lenses.segments.read.formats import OBJECTS_FILE, read_drawings
from dissonance.progress import Progress
from dissonance.scorecards.answers import PUBLICATIONS, list_answer_files
from dissonance.scorecards.occlusion import OcclusionDataset
from dissonance.scorecards.photos import AnnotatedPhoto, PhotoDataset
from dissonance.scorecards.protocol import Dataset
from dissonance.scorecards.published import Publication, download_missing
from dissonance.scorecards.similarity import SimilarityDataset, read_materials, read_objects
from dissonance.scorecards.trials import TrialDataset

GEIRHOS = Publication(
    "rgeirhos/texture-vs-shape",
    "ccd0c01d42c0a8a834e90ec141e7f24fa915dc23",
    "geirhos2019",
    "The stimuli are CC BY 4.0.",
)
MOHSENI = Publication(
    "SinaMohseni/Text-classification-explanation-evaluation",
    "2dc8d0995fe1b2f2eb3cbd796033602b853a5917",
    "mohseni2018",
    "The repository is under the MIT licence. The photos belong to others.",
)
LANGLOIS = Publication(
    "czhao39/neurips-attention",
    "ee580ee2ec74d98384e2510fc0fcabe0e0f7fbcd",
    "langlois2021",
    "The photos are CC BY 4.0.",
)
MUR = Publication(
    "rsagroup/rsatoolbox",
    "da04b79a5ed51acd4a96e2137ff8837f5736d9bf",
    "mur2013",
    "The repository is under the MIT licence. The images, which Kriegeskorte et al. (2008) used, state none.",
)
LAGUNAS = Publication(
    "mlagunas/material-appearance-similarity",
    "e5fccab94462f8b245e29818a31e83253369db6e",
    "lagunas2019",
    "The repository is under the GPL 2.0.",
)
MANIQUET = Publication(
    "TimManiquet/recurrent_issues_DNNs",
    "a8245984f0ba94ad43db7a985354dfc2d9542860",
    "maniquet2025",
    "The repository is under the MIT licence.",
)


def read_outlines(files: list[Path]) -> list[AnnotatedPhoto]:
    """A photo's label is its name without the number. Each JSON file is a participant's, or the objects'."""
    drawings = {
        file.name: {drawing.image: drawing for drawing in read_drawings(file) or []}
        for file in files
        if file.suffix == ".json"
    }
    photos = []
    for file in files:
        if file.suffix == ".jpg":
            size = read_image_size(file)
            masks = {
                name: drawn[file.name].rasterize(size)
                for name, drawn in drawings.items()
                if file.name in drawn
            }
            object_mask = masks.pop(OBJECTS_FILE, None)
            people = {Path(name).stem: mask for name, mask in masks.items() if mask.any()}
            photos.append(AnnotatedPhoto(file, people, file.stem.rstrip(digits), object_mask))
    return photos


def read_attention(files: list[Path]) -> list[AnnotatedPhoto]:
    """The ratings of `image_r_10.jpg` are in `img10_patchRate.mat`."""
    files_by_name = {file.name: file for file in files}
    photos = []
    for file in files:
        if file.suffix == ".jpg":
            ratings = loadmat(files_by_name[f"img{file.stem.removeprefix('image_r_')}_patchRate.mat"])["map"]
            photos.append(AnnotatedPhoto(file, ratings / ratings.max()))
    return photos


_DECLARATIONS: tuple[Dataset, ...] = (
    TrialDataset(
        name="cue-conflict",
        publication=GEIRHOS,
        description="Ten people classified 1,280 images that have one class's shape and another's texture.",
        limits="An answer counts as right if it names the shape.",
        classes=tuple(IMAGENET_GROUPS),
        stimulus_directory="stimuli/style-transfer-preprocessed-512",
    ),
    TrialDataset(
        name="edges",
        publication=GEIRHOS,
        description="Ten people classified 160 drawings of objects' edges.",
        limits="People made few errors, so κ has a wide interval.",
        classes=tuple(IMAGENET_GROUPS),
        stimulus_directory="stimuli/edges",
    ),
    TrialDataset(
        name="silhouettes",
        publication=GEIRHOS,
        description="Ten people classified 160 black silhouettes.",
        limits="With 160 images, only large differences show.",
        classes=tuple(IMAGENET_GROUPS),
        stimulus_directory="stimuli/filled-silhouettes",
    ),
    PhotoDataset(
        name="outlines",
        publication=MOHSENI,
        description="Nine people drew round the area that explains the class, in 66 photos of 14 classes.",
        limits="Most people drew round the whole object. The photos may be in models' training sets.",
        classes=(
            *("ant", "ball", "bird", "car", "cat", "chair", "computer"),
            *("dog", "elephant", "phone", "plane", "shark", "ship", "zebra"),
        ),
        imagenet_groups={
            "ball": ["n02778669"],
            "computer": ["n03180011", "n03485407", "n03642806", "n03832673"],
            "plane": ["n02690373", "n04552348"],
        },
        read=read_outlines,
        source="outlines",
    ),
    PhotoDataset(
        name="attention",
        publication=LANGLOIS,
        description="People rated how informative each patch is, in 25 photos.",
        limits=(
            "With 25 photos, only large differences show. The photos have no labels, so a model's own top "
            "class is explained. The ratings are pooled, so there is no noise ceiling. The photos may be in "
            "models' training sets."
        ),
        read=read_attention,
        source="patch ratings",
    ),
    SimilarityDataset(
        name="objects",
        publication=MUR,
        description="16 people arranged 92 images of objects by their similarity.",
        limits="People differ much from one another, and with 92 images only large differences show.",
        read=read_objects,
    ),
    SimilarityDataset(
        name="materials",
        publication=LAGUNAS,
        description="People chose which of two materials looks more like a third, in 3,000 triplets.",
        limits=(
            "All images are renderings of one shape in one light, so pixels alone do well. The votes do not "
            "identify people, so only images are resampled."
        ),
        read=read_materials,
    ),
    OcclusionDataset(
        name="occlusion",
        publication=MANIQUET,
        description=(
            "218 people classified 80 objects of 8 classes, in 17 conditions: unaltered, occluded, "
            "cluttered or phase-scrambled."
        ),
        limits=(
            "About half of people's trials were masked, and each person saw only some conditions. A "
            "model's head is fitted to 64 unaltered images, and the intervals do not allow for refitting it."
        ),
    ),
)
DATASETS: dict[str, Dataset] = {dataset.name: dataset for dataset in _DECLARATIONS}


def select_datasets(only: Iterable[str]) -> list[Dataset]:
    """Return the data sets named in `only`, or all if it is empty, in the order of `DATASETS`."""
    requested = {normalize_name(name): name for name in only}
    available = {normalize_name(name): dataset for name, dataset in DATASETS.items()}
    if unknown := [name for key, name in requested.items() if key not in available]:
        raise DissonanceError(
            f"There is no data set {unknown[0]!r}. The data sets are {format_list(DATASETS)}."
        )
    return [dataset for key, dataset in available.items() if key in requested or not requested]


def download_datasets(datasets: Sequence[Dataset], directory: Path | None, progress: Progress) -> Path:
    """Complete the copy in `directory`, by default in the user's cache, and return its path."""
    directory = directory or open_user_cache("data", expires=False).directory
    publications = [*PUBLICATIONS.values(), *(dataset.publication for dataset in datasets)]
    files = [file for d in datasets for file in (*d.files, *list_answer_files(d.name).values())]
    download_missing(files, {p.repository: p.commit for p in publications}, directory, progress)
    return directory
