"""`study.toml`: what the researcher may edit. The defaults are the protocol of Zhang et al. (2019)."""

from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BaseModel, Field, model_validator

from dissonance.io.text import StrictModel
from dissonance.study.participant_text import ParticipantText

Channel = Annotated[int, Field(ge=0, le=255)]
StudyFill = tuple[Channel, Channel, Channel] | Literal["white", "black", "mean", "blur"]
GREY = (124, 116, 104)
Address = Annotated[str, Field(pattern=r"^(https?://\S+)?$")]


class ExplainSettings(StrictModel):
    value: Literal["logit", "probability"] = Field(
        "logit", description='"logit" (the label\'s logit minus the mean logit) or "probability"'
    )
    tolerance: float = Field(0.2, gt=0, description="stop once the estimated relative error is under this")
    max_passes: int = Field(4096, ge=16, le=16384, description="or after this many model passes")
    half_precision: bool = Field(True, description="allow bfloat16 where it is quicker and passes a check")
    wrong_answers: bool = Field(True, description="where a model errs, explain its answer too")
    reveal: bool = Field(True, description="let models take the reveal task")


class AnalysisSettings(StrictModel):
    include_misclassified: bool = Field(False, description="compare models on images they get wrong, too")
    prior: float = Field(0.1, gt=0, description="Plackett-Luce penalty on squared log-worths")
    rbo_p: float = Field(0.9, gt=0, lt=1, description="persistence of rank-biased overlap")
    difficult_above: float = Field(10, ge=0, description="an image that needs more segments is difficult")
    resamples: int = Field(1000, ge=50, le=100_000, description="bootstrap resamples and permutations")


class Posting(StrictModel):
    """A recruiter's reward for a run, and its completion codes and redirects."""

    reward: float = Field(0, ge=0, description="what the recruiter pays for a run, to show hourly pay")
    complete_code: str = Field("", description="Prolific: the completion code")
    no_consent_code: str = Field("", description="Prolific: for those who decline or withdraw")
    complete_url: Address = Field("", description="Connect: the redirect at the end")
    paid_screen_out_url: Address = Field("", description="Connect: the redirect after failed checks")
    credit_url: Address = Field("", description="SONA: the server-side completion URL")

    @model_validator(mode="before")
    @classmethod
    def _drop_retired_keys(cls, values: Any) -> Any:
        """Drop two keys of stored studies whose exits may reject a participant without pay."""
        if not isinstance(values, dict):
            return values
        return {key: values[key] for key in values if key not in ("failed_checks_code", "screen_out_url")}


class RecruiterSettings(Posting):
    name: Literal["link", "prolific", "connect", "sona"] = Field(
        "link", description='"link" (anyone who has it), "prolific", "connect" or "sona"'
    )
    currency: str = Field("USD", pattern=r"^[A-Z]{3}$", description='of rewards and bonuses, such as "GBP"')


class TaskSettings(StrictModel):
    people: int = Field(5, ge=0, description="for each image; 0 skips this task")
    instructions: str


class ImageTaskSettings(TaskSettings):
    """The settings of a task whose runs are assigned image by image, not in fixed sets."""

    trials: int = Field(25, ge=1, description="the most images in one person's run")
    practice: int = Field(1, ge=0, description="practice images in a run, if the study has any")
    posting: Posting = Field(Posting(), description="this task's own reward and exits, as in [recruiter]")


class SelectSettings(ImageTaskSettings):
    checks: int = Field(2, ge=0, description="gold images in a run, once you have marked them")
    check_overlap: float = Field(
        0.5, ge=0, le=1, description="to pass, this share of the first three clicks must be gold"
    )
    failures_allowed: int = Field(1, ge=0, description="one more failed check ends the run")
    easy_classes: tuple[str, ...] = Field((), description="checks alternate between these")
    difficult_classes: tuple[str, ...] = Field((), description="and these")
    instructions: str = (
        "You will see photos, each cut into pieces, and the name of something in each photo.\n\n"
        "Choose the pieces that help you to identify it, the most important first. "
        "Its surroundings count too, if they help.\n\n"
        "Each piece shows its number. Choose a piece again to take it back."
    )


class RevealSettings(ImageTaskSettings):
    people: int = Field(5, ge=0, description="for each image and ordering; 0 skips this task")
    trials: int = Field(20, ge=1, description="the most images in one person's run")
    models: tuple[str, ...] = Field((), description="whose orderings to show; empty for every model")
    random_control: bool = Field(False, description="add a random ordering")
    uncover: int = Field(25, ge=1, description="segments shown one by one, before the whole image")
    guesses: int = Field(3, ge=1, le=10, description="after each segment")
    last_guesses: int = Field(3, ge=1, le=10, description="on the whole image")
    bonus_cents: int = Field(3, ge=0, le=500, description="to whoever needed the fewest segments in a cohort")
    edit_distance: int = Field(1, ge=0, le=3, description="typing errors forgiven in a guess")
    other_names: tuple[str, ...] = Field((), description="more names of things, never taken for typos")
    instructions: str = (
        "A photo is hidden, and you will see it one piece at a time.\n\n"
        "Say what it shows, from as few pieces as you can. If you cannot tell yet, ask for one more piece."
    )
    synonyms: dict[str, tuple[str, ...]] = Field({}, description='more right answers: teapot = ["kettle"]')
    wrong_answers: dict[str, tuple[str, ...]] = Field({}, description='never right: teapot = ["pot"]')


class ClassifySettings(TaskSettings):
    people: int = Field(60, ge=0, description="for each set of items")
    examples: int = Field(3, ge=0, description="of each class; fixed at init")
    set_size: int = Field(12, ge=1, description="items in a set; fixed at init")
    question: str = "Which class does this picture belong to?"
    instructions: str = "Look at these examples. You will then sort new pictures into the same classes."


class ServerSettings(StrictModel):
    lease_minutes: float = Field(15, gt=0, description="slots are freed after this long on one image")
    first_lease_minutes: float = Field(5, gt=0, description="or this long after consent, with no image done")
    arrivals_per_hour: int = Field(500, ge=1, description="new people from one network address")
    requests_per_second: int = Field(20, ge=1, description="from one person")
    fast_seconds: float = Field(1, ge=0, description="an answer quicker than this is flagged")


class Settings(StrictModel):
    title: str = Field("Dissonance study", description="the report's heading")
    seed: int = Field(0, ge=0, description="for every random choice")
    fill: StudyFill = Field(
        GREY, description='hidden segments: [R, G, B], "white", "black", "mean" or "blur"'
    )
    database: str = Field("", description="a PostgreSQL URL; empty for SQLite in this directory")
    design: Literal["crowd", "lab"] = Field(
        "crowd", description='"crowd": typed guesses, a class once a person; "lab": classes repeat'
    )
    explain: ExplainSettings = ExplainSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    select: SelectSettings = SelectSettings()
    reveal: RevealSettings = RevealSettings()
    classify: ClassifySettings = ClassifySettings()
    recruiter: RecruiterSettings = RecruiterSettings()
    server: ServerSettings = ServerSettings()
    text: ParticipantText = ParticipantText()

    def get_task(self, name: str) -> Any:
        """Return the section of the task `name`."""
        return getattr(self, name)

    def get_posting(self, task: str | None) -> RecruiterSettings:
        """Return `[recruiter]`, overridden by `[TASK.posting]`."""
        task_posting = getattr(task and self.get_task(task), "posting", Posting())
        return self.recruiter.model_copy(update=task_posting.model_dump(exclude_unset=True))

    @model_validator(mode="after")
    def _validate_exit_codes(self) -> Self:
        postings = [self.get_posting(name) for name, section in self if isinstance(section, TaskSettings)]
        completion_codes = {posting.complete_code for posting in postings} - {""}
        if shared := completion_codes & {posting.no_consent_code for posting in postings}:
            raise ValueError(f"no_consent_code = {min(shared)!r} is also a complete_code; use another code")
        return self


def format_settings(settings: Settings) -> str:
    """The settings as TOML, each with its description as a comment."""
    document = tomlkit.document()
    _fill_table(document, settings)
    return tomlkit.dumps(document)


def _fill_table(table: tomlkit.TOMLDocument | tomlkit.items.Table, settings: BaseModel) -> None:
    plain = settings.model_dump(mode="json")
    item: tomlkit.items.Item
    fields = type(settings).model_fields
    for name in sorted(fields, key=lambda name: (name != "name", name == "instructions")):
        value, description = getattr(settings, name), fields[name].description
        if name == "posting":  # Its keys are listed once, under [recruiter].
            item = tomlkit.item(value.model_dump(exclude_unset=True))
        elif isinstance(value, BaseModel):
            _fill_table(item := tomlkit.table(), value)
        elif isinstance(value, str) and "\n" in value:
            item = tomlkit.string(value, multiline=True)
        else:
            item = tomlkit.item(plain[name])
        table.add(name, item.comment(description) if description else item)
