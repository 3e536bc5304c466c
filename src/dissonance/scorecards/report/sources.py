"""The tables of data sets and known models, and the methods."""

import pandas as pd

from dissonance.report.document import Table
from dissonance.report.references import format_citation, format_inline_citation
from dissonance.report.wording import (
    join_names,
)
from dissonance.scorecards.answers import PUBLICATIONS
from dissonance.scorecards.protocol import Dataset
from dissonance.scorecards.reference import (
    read_reference_scores,
    tabulate_models,
)

OCCLUSION_METHOD = (
    "On occlusion, every model answered through a logistic head on its embedding, fitted to the unaltered "
    "images of other objects in five folds. κ was taken within each condition and pooled, and objects were "
    "resampled whole. The baseline is the best of always giving one answer, and the same head on "
    "28 × 28 pixels."
)
_PUBLISHED_METHOD = (
    "Published models were scored from their authors' answers "
    f"({format_citation(*(source.reference for source in PUBLICATIONS.values()))}), "
    "which reflect the authors' preprocessing. CLIP models had the prompt “a photo of a {class}.”, and "
    "vision-language models a multiple-choice question; a reply that names no class is wrong."
)
_MODEL_HEADERS = {"imagenet_accuracy": "ImageNet accuracy"}


def build_source_tables(datasets: list[Dataset]) -> list[Table]:
    sources = pd.DataFrame(
        {
            "dataset": dataset.name,
            "description": dataset.description,
            "limits": dataset.limits,
            "credit": f"{format_inline_citation(source.reference)}. {source.licence}",
            "repository": source.repository,
            "commit": source.commit,
        }
        for dataset in datasets
        for source in [dataset.publication]
    )
    headers = {
        "dataset": "Data set",
        "description": "What people did",
        "limits": "Limits",
        "credit": "Credit",
    }
    models = tabulate_models()
    citations = {name: format_inline_citation(source.reference) for name, source in PUBLICATIONS.items()}
    models["citation"] = models["repository"].map(citations)
    shown = models[["model", "family", "protocol", "imagenet_accuracy"]].assign(
        answers=(models["citation"] + ", " + models["repository"]).fillna("run here: " + models["source"])
    )
    caption = (
        "Top-1 accuracy is from torchvision, timm, OpenCLIP or the answers' authors, where they give it. "
        "SIN is Stylized ImageNet, and VLM a vision-language model."
    )
    reference = read_reference_scores().merge(models)
    return [
        Table("datasets", "The data", "", sources, sources[list(headers)], headers=headers),
        Table("reference", "The known models", caption, reference, shown, headers=_MODEL_HEADERS, digits=3),
    ]


def write_scorecard_methods(scores: pd.DataFrame, datasets: list[Dataset], tolerance: float) -> list[str]:
    is_occlusion = scores["dataset"] == "occlusion"
    measures = set(scores.loc[~is_occlusion, "measure"])
    cite = format_citation
    sources = join_names(f"{dataset.name} ({cite(dataset.publication.reference)})" for dataset in datasets)
    class_counts = {len(dataset.classes) for dataset in datasets if dataset.output_field == "answers"} - {0}
    by_measure = {
        "kappa": (
            f"On trials, a model answered with the one of {' or '.join(map(str, sorted(class_counts)))} "
            "classes whose members had the highest mean probability, and its error consistency κ "
            f"({cite('geirhos2020')}) was averaged over people. Its baseline is the highest κ of always "
            "giving one answer, which a model beats if its interval is above that."
        ),
        "shape_bias": (
            "On cue-conflict, all intervals and tests allow for images that share a shape or a texture. A "
            "shape bias is called above or below 0.5 if its interval excludes that, and above or below "
            "people's if the two intervals do not overlap."
        ),
        "spearman": (
            "On objects, the cosine distances between a model's embeddings were correlated with each "
            "person's dissimilarities by Spearman's ρ. The baseline is the same distance on 28 × 28 pixels."
        ),
        "triplet_agreement": (
            "On materials, the score is the share of people's votes that the cosine distances between a "
            "model's embeddings match. The baseline is the same distance on 28 × 28 pixels."
        ),
        "tau": (
            f"Each photo was cut into 50 segments ({cite('achanta2012')}), whose Shapley values "
            f"({cite('shapley1953', 'zhang2019')}) were estimated to a relative error of {tolerance:g}. Per "
            f"pixel, they were compared with people's evidence by weighted τ ({cite('vigna2015')})."
        ),
    }
    return [
        f"Models were compared with people on {sources}. Images were resized without cropping.",
        *(sentence for measure, sentence in by_measure.items() if measure in measures),
        *([OCCLUSION_METHOD] if is_occlusion.any() else []),
        "Intervals are from 1,000 bootstrap resamples of images and people, or are Wilson's for a model's "
        "accuracy and shape bias on trials other than occlusion's. For similarity, they are from the "
        f"first-order variance ({cite('aronow2015')}).",
        f"Paired tests are corrected within a data set ({cite('holm1979')}).",
        "A rank's range runs from one more than the number of models shown to be higher to the number not "
        "shown to be lower, by paired t-tests from the first-order variance, corrected over that model's "
        "comparisons on that score. For a known model whose outputs are not at hand, the standard error of a "
        "difference is bounded by the sum of the two.",
        _PUBLISHED_METHOD,
    ]
