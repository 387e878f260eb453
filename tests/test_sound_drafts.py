"""Whatever its weights, a model with a phrasebook writes only what its head calls for."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOOK, assert_sound, tiny_model

from mpo import NEVER
from rrg.core.observations import LIKELY, POSSIBLE, UNDECIDED, UNLIKELY
from rrg.core.phrasebook import FINDINGS, Details
from rrg.core.vocabulary import END

GRID = [(1, 0), (0.4, 0.6), (0, 1)]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 999),
    parts=st.booleans(),
    max_length=st.sampled_from([2, 9, 30, 100]),
    level=st.sampled_from([-9, -3, -1.5, 0, 9]),
    beam=st.integers(1, 5),
)
@torch.no_grad()
def test_searched_and_sampled_drafts_are_sound(seed, parts, max_length, level, beam):
    model = tiny_model(seed, parts=parts, max_length=max_length, backbone_depth=1, patch_grid=2, layers=1)
    model.findings.offset.normal_(level, 1)
    features, weights = torch.randn(2, 4, 64), torch.tensor(GRID).expand(2, -1, -1)
    scores = model.findings(features)
    calls, details = model.findings.calls(model.findings.log_odds(scores), weights), model.findings.sure_details(scores)
    searched = model.generate(features, GRID, beam)
    sampled = model.sample(model.encode(features, weights), 1).ids.unflatten(0, (2, 3))
    for study in range(2):
        for at, found in enumerate(searched[study]):
            assert found.finished and END in sampled[study, at]
            for ids in (found.ids, sampled[study, at].tolist()):
                tokens = model.vocabulary.decode(ids)
                assert_sound(model.config, tokens, calls[study, at].tolist(), details[study].tolist())


def drafted(model, **log_odds):
    """The draft at each preference where the head says just this, by each finding's first word."""
    model.findings.slope.zero_()
    model.findings.offset.copy_(torch.tensor([log_odds.get(name.split()[0], log_odds["rest"]) for name in FINDINGS]))
    return [" ".join(model.vocabulary.decode(one.ids)) for one in model.generate(torch.randn(1, 4, 512), GRID)[0]]


def test_words_follow_the_probability():
    head = tiny_model().findings
    head.thresholds[:], head.doubts[:] = torch.tensor([0.5, 0.2]).logit(), torch.tensor([0.5, 0.05]).logit()
    log_odds = torch.tensor([[0.5, 0.49, 0.21, 0.06] + [0.04] * (len(FINDINGS) - 4)]).logit()
    fluent, clinical = head.calls(log_odds, torch.eye(2)[None])[0, :, :5].tolist()
    assert fluent == [LIKELY, UNLIKELY, UNLIKELY, UNLIKELY, UNLIKELY]
    assert clinical == [LIKELY, POSSIBLE, POSSIBLE, UNDECIDED, UNLIKELY]

    head.ceiling[3], head.urgent[4], head.thresholds[0] = -3, -4, NEVER
    assert head.calls(log_odds, torch.eye(2)[None])[0, 0, [0, 3, 4]].tolist() == [LIKELY, POSSIBLE, UNDECIDED]


def test_a_further_finding_takes_the_general_words_place_only_where_it_is_likely():
    model = tiny_model()
    assert all("support device" in text for text in drafted(model, Support=3, Pacemaker=-0.1, rest=-9))
    assert all("pacemaker" in text and "device" not in text for text in drafted(model, Support=3, Pacemaker=1, rest=-9))
    assert not any("pacemaker" in text for text in drafted(model, Support=-9, Pacemaker=9, rest=-9))


def test_a_head_that_can_decide_nothing_says_so():
    model = tiny_model()
    model.findings.thresholds[:], model.findings.doubts[:] = 0, -5
    assert set(drafted(model, rest=-1)) == {"the study is inconclusive ."}


@pytest.mark.parametrize(("struck", "left"), [((1, 0, 3), (1, 0, 0)), ((1, 0, 0), (1, 0, 3))])
def test_a_detail_is_shed_where_its_sentence_is_struck(struck, left):
    book = tuple(one for one in BOOK if (one.states, one.details) != ("Pneumothorax", Details(*struck)))
    model, by_text = tiny_model(phrasebook=book), {one.text: one for one in book}
    model.findings.detail_slope.zero_()
    model.findings.detail_offset[:, 0, 0] = model.findings.detail_offset[:, 2, 2] = 5
    for text in drafted(model, Pneumothorax=3, rest=-9):
        assert by_text[text[: text.index(".") + 1]].details == left
