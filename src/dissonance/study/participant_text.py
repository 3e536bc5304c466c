"""`[text]` in `study.toml`: every word that participants read, apart from each task's instructions.

Text is plain. A blank line starts a paragraph, and names in braces are filled in.
"""

import re

from pydantic import ValidationInfo, field_validator

from dissonance.errors import format_list
from dissonance.io.text import StrictModel


class ParticipantText(StrictModel):
    language: str = "en"
    title: str = "Picture study"

    consent_heading: str = "Before you begin"
    consent: str = (
        "This study compares how people and computers recognise pictures. "
        "You will look at some pictures and answer a question about each.\n\n"
        "We record your answers, how long they take, whether you paste text or leave the page, "
        "and the id that your recruiter gave you, if any. Answers may be published without that id. "
        "We set no cookies and do not store your network address.\n\n"
        "Taking part is voluntary. You can withdraw at any time before the end, and your answers are then "
        "deleted. To have them deleted later, contact the researcher who invited you."
    )
    consent_changed: str = "This form has just been changed. Please read it again."
    agree: str = "I agree to take part"
    decline: str = "No, thank you"
    withdraw: str = "Withdraw"
    withdraw_question: str = (
        "Withdraw from the study? Your answers will be deleted. Pay or credit is only for those who finish."
    )
    keep_going: str = "Keep going"

    instructions_heading: str = "How it works"
    length: str = "Pictures to go: {n}."
    keep_address: str = "If you are interrupted, open this page's address again to carry on."
    start: str = "Start"
    progress: str = "{n} of {total}"
    practice: str = "Practice"
    preview: str = "Preview"
    next: str = "Next"
    preview_ended: str = "This was a preview. It does not count in the results, and has no code."

    select_question: str = "Which pieces help you to identify this?"
    select_checks: str = (
        "A few of the photos are checks: we compare your first choices there with ours. "
        "If they differ too often, the study ends early."
    )
    select_hint: str = "Most important first."
    select_keys: str = "Keyboard: arrows move, Space chooses, Backspace undoes."
    piece: str = "Piece {n}"
    piece_chosen: str = "Piece {n}, your number {rank}"
    undo: str = "Undo"
    done: str = "Done"
    feedback_practice: str = "That is how it works."
    feedback_passed: str = "Well chosen. The pieces that we chose have a dashed outline."
    feedback_failed: str = "We chose other pieces: they have a dashed outline. Please look carefully."

    reveal_rules: str = "You have {n} guesses after each piece. In the end you will see the whole photo."
    reveal_rules_lab: str = "You choose from a list, and have one answer for each photo."
    reveal_bonus: str = "Each time that you need the fewest pieces in your group, you earn {amount} extra."
    reveal_points: str = "A right answer scores a point for each piece that is still hidden."
    reveal_keys: str = "Keyboard: Enter guesses, the down arrow shows one more."
    reveal_question: str = "What is in the photo?"
    picture: str = "The picture"
    pieces_shown: str = "Pieces shown: {n}"
    whole_shown: str = "This is the whole photo."
    your_guess: str = "Your guess"
    guess: str = "Guess"
    guesses_left: str = "Guesses left: {n}"
    wrong_guess: str = "Not “{guess}”."
    general_guess: str = "“{guess}” is close. Can you be more exact? That cost no guess."
    repeated_guess: str = "You have tried “{guess}” already. That cost no guess."
    show_more: str = "Show one more"
    show_whole: str = "Show the whole photo"
    skip: str = "Give up, and show the whole photo"
    give_up: str = "I don't know"
    right: str = "That's right!"
    points: str = "Points for this photo: {n}"
    score: str = "Your score: {n}"
    named: str = "You named {n} of {total}."
    present_question: str = "The answer was “{label}”. Is it in the photo?"
    present_yes: str = "Yes"
    present_no: str = "No"
    present_unsure: str = "I don't know"
    rating_question: str = "How difficult was it to identify?"
    ratings: tuple[str, str, str, str, str] = ("Very easy", "Easy", "Neither", "Difficult", "Very difficult")

    examples: str = "Examples"
    example: str = "An example of {label}"

    complete_heading: str = "Thank you!"
    complete: str = "You have finished, and your answers are saved."
    credit: str = (
        "We are asking SONA to grant your credit. If it is not there within a day, "
        "send your code to the researcher."
    )
    credit_granted: str = "Your credit has been granted."
    credit_refused: str = (
        "SONA did not grant your credit. Please send your code to the researcher, who can grant it."
    )
    unpaid: str = "Pay or credit is only for those who finish, so you will not receive any."
    earned: str = "This still counts as taking part: any pay or credit is yours."
    code: str = "Your code"
    no_code: str = "There is no code for this page, and you do not need one."
    give_back: str = (
        "If you still hold a place in this study at {recruiter}, please return or cancel it there."
    )
    wait_or_give_back: str = "If you would rather not wait, return or cancel your place at {recruiter}."
    leave: str = "Return to {recruiter}"
    next_person: str = "Next person"
    declined_heading: str = "Thank you anyway"
    declined: str = "You chose not to take part."
    withdrawing_heading: str = "Sending your withdrawal…"
    withdrawing: str = (
        "Please keep this page open until your withdrawal is confirmed. If you have to close it, "
        "open the study again in this browser when you are online, or tell the researcher."
    )
    withdrawn_heading: str = "You have withdrawn"
    withdrawn: str = "Your answers have been deleted."
    withdrawn_kept: str = "Your answers will not be used, and the researcher has been asked to delete them."
    screened_out_heading: str = "The study ends here"
    screened_out: str = (
        "Too many of your answers on our check pictures differed from ours. Thank you for trying."
    )
    excluded_heading: str = "This turn has ended"
    excluded: str = "The researcher has freed this computer for the next person."
    full_heading: str = "This study is full"
    full: str = "Thank you for coming. We already have all the people that we need."
    not_open_heading: str = "Not open yet"
    not_open: str = "The study is not taking people at the moment. Please try again a little later."
    reserved_heading: str = "Every place is in use"
    reserved: str = (
        "Other people are taking part now. A place may come free: please try again a little later."
    )
    ended_heading: str = "Your turn has ended"
    ended: str = (
        "Each person can take part once, and you have already finished, declined or withdrawn. "
        "If you are missing pay or credit, contact the researcher."
    )
    repeat_heading: str = "You have been here before"
    repeat: str = (
        "Each person can take part once. To carry on where you stopped, "
        "go back to your other tab or your browser's history, or ask the researcher for your link."
    )
    bad_link_heading: str = "This link does not work"
    bad_link: str = "Please open the study from the place where you were invited."
    busy_heading: str = "Too many people at once"
    busy: str = "Many people have just joined from your network. Please try again in a few minutes."
    try_again: str = "Try again"
    offline: str = "Reconnecting… Keep this page open, and nothing will be lost."
    slow: str = "Waiting for the server… Keep this page open."
    behind: str = "This page was out of date, so your last action was not saved. It is up to date now."

    @field_validator("*")
    @classmethod
    def _validate_placeholders(cls, text: str, field: ValidationInfo) -> str:
        """Reject a placeholder that the field's default lacks, which would be displayed literally."""
        default = cls.model_fields[str(field.field_name)].default
        allowed, used = (set(re.findall(r"{\w+}", str(words))) for words in (default, text))
        if allowed and used - allowed:
            raise ValueError(
                f"{format_list(sorted(used - allowed))} is not one of {format_list(sorted(allowed))}"
            )
        return text
