import random
import re
from collections import Counter
from itertools import product

import pytest

from rrg import UserError
from rrg.core.observations import OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.core.phrasebook import FINDINGS, FURTHER, Details
from rrg.metrics.flaws import flaws
from rrg.reading.facts import compares_with_prior, facts
from rrg.reading.lexicon import NAMINGS
from rrg.reading.phrasebook import Rewriter, make_phrasebook, printed, signed_off
from rrg.reading.text import sentence_texts, tokenize
from rrg.reading.wording import Statement, denial, statements

REPORT = (
    "Jane Roe, MRN 4471902, born 3/4/1951. Compared to 1/15/2021, a stable small left pleural effusion is seen. "
    "The heart is normal in size. No pneumothorax. Dr. Quill was called at 10:30. Recommend follow-up CT."
)


def book_of(*reports, patients=3, min_count=3):
    said = Counter({sentence: patients for report in reports for sentence in sentence_texts(tokenize(report))})
    return make_phrasebook(said, min_count)


@pytest.mark.parametrize("finding", FINDINGS)
def test_every_statement_says_just_what_it_is_filed_under(finding):
    choices = NAMINGS[finding].wordings.split("|"), ["there", "seen", ""], product(range(4), repeat=3), [False, True]
    general = FURTHER.get(finding, finding)
    for phrase in {
        Statement(finding, w, frame, Details(*d), hedged).phrase() for w, frame, d, hedged in product(*choices)
    }:
        read = {(OBSERVATIONS[fact.observation], fact.status) for fact in facts(phrase.text)}
        assert read == ({(general, UNCERTAIN if phrase.hedged else POSITIVE)} if general else set()), phrase.text
        again = {one.finding: one.phrase() for one in statements(phrase.text)}
        assert again.keys() == {finding, general} - {""} and again[finding][1:] == phrase[1:], phrase.text
        assert not any(flaws(phrase.text.split())) and not compares_with_prior(phrase.text)
        assert not re.search(r"\ba [aeiou]|\ban [^aeiou]|\bare an? |lung .* lungs?\b", phrase.text), phrase.text


@pytest.mark.parametrize(
    ("sentence", "said"),
    [
        ("A stable tiny left apical pneumothorax is seen.", ["a small left pneumothorax is seen ."]),
        ("There are patchy bibasilar opacities.", ["there are opacities in both lower zones ."]),
        ("Heart size is mildly enlarged.", ["the heart size is mildly enlarged ."]),
        ("Questionable large right effusion.", ["possible right effusion ."]),
        ("Left pacemaker.", ["support device .", "left pacemaker ."]),
        ("The lungs are hyperexpanded.", ["the lungs are hyperexpanded ."]),
        ("No hiatal hernia or mass.", []),
        ("The chest tube has been removed.", []),
    ],
)
def test_a_finding_keeps_its_noun_and_frame_and_sheds_the_rest(sentence, said):
    assert [one.phrase().text for one in statements(" ".join(tokenize(sentence)))] == said


@pytest.mark.parametrize(
    ("sentence", "denied"),
    [
        ("No focal consolidation, effusion, or pneumothorax.", "Consolidation Pneumonia Pneumothorax Pleural Effusion"),
        ("The cardiomediastinal silhouette is within normal limits.", "Enlarged Cardiomediastinum Cardiomegaly"),
        ("Bony structures are intact.", "Fracture"),
        ("The pleural spaces are clear.", "Pneumothorax Pleural Effusion Pleural Other"),
        ("No evidence of sarcoidosis.", None),
        ("No pneumothorax per Quill.", None),
        ("The mediastinum is stable.", None),
        ("No change in the effusion.", None),
        ("The right lung is clear.", None),
        ("The lungs are clear of.", None),
        ("There is no acute bony findings.", None),
        ("The cardiac silhouette is clear.", None),
        ("No pneumothorax, effusion is present.", None),
        ("Otherwise clear lungs without effusion.", None),
    ],
)
def test_a_denial_enters_only_if_all_of_it_is_understood(sentence, denied):
    phrase = denial(" ".join(tokenize(sentence)))
    assert (phrase and " ".join(phrase.denies)) == denied


def test_names_dates_calls_and_advice_stay_out_however_common(caplog):
    with caplog.at_level("INFO", "rrg"):
        texts = {phrase.text for phrase in book_of(REPORT, patients=50)}
    assert not re.search(r"\d|jane|roe|mrn|quill|called|stable|compared|recommend", " ".join(texts))
    assert {"a small right pleural effusion is seen .", "a pleural effusion is seen .", "no pneumothorax ."} < texts
    assert "keep 50% of" in caplog.text and "Recommend follow-up CT. (50)" in caplog.text


def test_a_denial_needs_several_patients_and_one_patients_sentence_is_never_shown(caplog):
    with caplog.at_level("INFO", "rrg"):
        texts = {phrase.text for phrase in book_of(REPORT, patients=2)}
        book_of(REPORT, patients=1, min_count=1)
    assert (
        "no pneumothorax ." not in texts
        and "a pleural effusion is seen ." in texts
        and "Roe" not in caplog.text.title()
    )


def test_a_report_is_learned_in_the_phrasebooks_sentences_with_its_findings_first():
    book = book_of(REPORT, "No effusion or pneumothorax.")
    known, report = {one.text: one for one in book}, tokenize(f"No effusion or pneumothorax. {REPORT}")
    learned = [sentence_texts(Rewriter(book)(report, random.Random(seed))) for seed in range(60)]
    for first, *rest in learned:
        assert known[first].states == "Pleural Effusion" and known[first].details.side in (0, 2)
        assert {*rest} <= {"the heart is normal in size .", "no pneumothorax .", "there is no pneumothorax ."}
    assert {known[first].hedged for first, *_ in learned} == {False, True} and len({*map(len, learned)}) > 1


def test_a_signed_list_can_only_lose_lines_and_must_still_state_each_finding():
    book = book_of(REPORT)
    lines = list(map(printed, book))
    kept = signed_off(book, [f" {line.upper()} " for line in lines if "left" not in line] + [""], "list.txt")
    assert kept == tuple(one for one in book if "left" not in one.text)
    with pytest.raises(UserError, match="line 2 of list.txt is none of"):
        signed_off(book, [lines[0], "All is well.", *lines], "list.txt")
    with pytest.raises(
        UserError, match='no longer state a possible Fracture; keep a line such as "There is a possible'
    ):
        signed_off(book, [line for line in lines if line != "There is a possible fracture."], "list.txt")
