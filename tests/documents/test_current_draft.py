"""A study's one current draft is that of its present images, under the model and preference last asked for."""

import copy
import json
import random
import uuid
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import httpx
import pydicom
import pytest
from checkout import ROOT
from dicom_archive import FakeOrthanc
from fake_dicom import key_object, make_dicom, phantom, presentation_state
from tiny import call

import infer
from rrg import Reporter, UserError
from rrg.bridge import Bridge
from rrg.documents import fhir
from rrg.documents.chain import current, settle
from rrg.documents.report import Lineage

MODELS = [ROOT / "tests/release/fixtures/exports" / name for name in ("default", "paper")]  # of one view and of two
STUDY, PICTURE = "2.25.100", phantom(24, 24)


@cache
def reporter(model=MODELS[0]):
    return Reporter(model, device="cpu", beam=1)


def image(number, study=STUDY, picture=PICTURE, **attributes):
    """The higher its number, the later it was taken."""
    uids = {"StudyInstanceUID": study, "SOPInstanceUID": f"{study}.{number}"}
    return make_dicom(picture, ContentTime=f"10{number:02}", **uids, **attributes)


def lineage(uid, replaces, signed=False):
    return Lineage(str(uid), STUDY, list(map(str, replaces)), signed, {}, None)


def named(draft, keyword):
    elements = (element for item in draft.get(keyword, []) for element in item.iterall())
    return [element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"]


def the_current(drafts):
    replaced = {uid for draft in drafts for uid in named(draft, "PredecessorDocumentsSequence")}
    (draft,) = [draft for draft in drafts if draft.SOPInstanceUID not in replaced]
    return draft


def subject(draft):
    """The images that it is on, and its model's hash and preference."""
    return set(named(draft, "CurrentRequestedProcedureEvidenceSequence")), draft.ContentSequence[2].TextValue


@pytest.mark.parametrize("seed", range(20))
def test_any_history_of_requests_races_and_lost_drafts_settles_on_the_last_request(seed):
    rng, drafts, answers = random.Random(seed), [], {}

    def ask(request, seen):
        key, replaces = settle("fhir", request, seen)
        assert answers.setdefault(fhir.uid(key), request) == request
        if fhir.uid(key) not in [draft.uid for draft in drafts]:
            drafts.append(lineage(key, [old.uid for old in replaces]))
        return fhir.uid(key)

    for _ in range(40):
        request = uuid.UUID(int=rng.randrange(3))
        if drafts and rng.random() < 0.4:
            drafts.pop(rng.randrange(len(drafts)))
        elif rng.random() < 0.2:
            ask(request, drafts[:-1])  # by a writer that has not seen the last
        else:
            uid, count = ask(request, drafts), len(drafts)
            assert [draft.uid for draft in current(drafts)] == [uid]
            assert (ask(request, drafts), len(drafts)) == (uid, count)


def test_two_drafts_that_name_each_other_get_a_current_one():
    a, b = uuid.UUID(int=1), uuid.UUID(int=2)
    key, _ = settle("fhir", a, [lineage(a, [b]), lineage(b, [a])])
    assert key not in (a, b)


@pytest.mark.parametrize("signed_as", [1, 2], ids=["in place", "as a successor"])
def test_a_signed_report_is_never_replaced_or_drafted_again(signed_as):
    a, b = uuid.UUID(int=1), uuid.UUID(int=3)
    drafts = [lineage(a, [], signed_as == 1), lineage("signed", [a], True)][:signed_as]
    assert settle("fhir", a, drafts) == (a, []) and settle("fhir", b, drafts) == (b, [])


class Folder:
    """infer.py's batch, with the interface of the fake archive."""

    def __init__(self, root):
        self.images, self.out = root / "in", root / "out"
        self.images.mkdir()

    def store(self, dataset):
        dataset.save_as(self.images / dataset.SOPInstanceUID)

    def delete(self, uid):
        (self.images / uid).unlink()

    def drafts(self, _):
        return [pydicom.dcmread(path) for path in self.out.iterdir()]

    def run(self, model=MODELS[0], pref="1,0", status=0):
        options = f"--model {model} --pref {pref} --beam 1 --device cpu --format sr --out {self.out}"
        assert call(infer, f"{self.images} {options}").exit_code == status


class Pilot(FakeOrthanc):
    """A bridge is started for each pass. Another model or preference starts without the state file."""

    def __init__(self, root):
        super().__init__()
        self.path, self.settings = root / "state", None
        self.path.write_text("0")

    def bridge(self, model=MODELS[0], pref="1,0"):
        return Bridge(self.client, reporter(model), self.path, pref)

    def run(self, model=MODELS[0], pref="1,0", status=None):
        if self.settings not in (None, (model, pref)):
            self.path.write_text("0")
        self.settings = model, pref
        steps(self.bridge(model, pref))


def steps(*bridges):
    for bridge in bridges * 4:
        bridge.step()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize("kind", [Folder, Pilot])
def test_arrivals_deletions_model_changes_and_restarts(kind, seed, tmp_path):
    rng, site, present, model, pref = random.Random(seed), kind(tmp_path), {0}, MODELS[0], "1,0"
    site.store(image(0))
    for _ in range(12):
        event, number = rng.choice(["image", "image", "model", "preference"]), rng.randrange(1, 4)
        if event == "image":
            site.delete(image(number).SOPInstanceUID) if number in present else site.store(image(number))
            present ^= {number}
        elif event == "model":
            model = rng.choice(MODELS)
        else:
            pref = rng.choice(["1,0", "0,1"])
        site.run(model, pref)
        drafts = site.drafts(STUDY)
        again = reporter(model).document([image(number) for number in present], pref, earlier=drafts)
        assert again.uid == the_current(drafts).SOPInstanceUID and subject(again.content) == subject(
            the_current(drafts)
        )
        assert f"{STUDY}.{max(present)}" in subject(again.content)[0]
    site.run(model, pref)
    assert len(site.drafts(STUDY)) == len(drafts)


def test_two_batches_that_did_not_see_each_other_are_mended_by_the_next(tmp_path):
    site = Folder(tmp_path)
    site.store(image(1))
    site.run(MODELS[0], "1,0")
    reporter().document(image(1), "0,1").content.save_as(site.out / "other.dcm", enforce_file_format=True)
    site.run(MODELS[0], "1,0")
    assert "bleu1=1" in subject(the_current(site.drafts(STUDY)))[1]


@pytest.fixture
def pilot(tmp_path, monkeypatch, caplog):
    """Its `wait` moves the bridge's clock."""
    site, skipped = Pilot(tmp_path), []
    clock = SimpleNamespace(monotonic=lambda: sum(skipped))
    monkeypatch.setattr("rrg.bridge.time", clock)
    site.wait = lambda: skipped.append(31)
    caplog.set_level("INFO", "bridge")
    return site


def is_withdrawn(drafts):
    return the_current(drafts).SeriesDescription.startswith("WITHDRAWN")


def test_a_rejection_note_makes_the_other_images_draft_current_and_the_last_withdraws_it(pilot):
    for dataset in (image(1), image(2), key_object("113001", image(2))):
        pilot.store(dataset)
        pilot.run()
    assert len(pilot.drafts(STUDY)) == 3 and subject(the_current(pilot.drafts(STUDY)))[0] == {f"{STUDY}.1"}
    pilot.store(key_object("113039", image(1)))
    pilot.run()
    assert len(pilot.drafts(STUDY)) == 4 and is_withdrawn(pilot.drafts(STUDY))


@pytest.mark.parametrize("kind", [Folder, Pilot])
@pytest.mark.parametrize(
    "late",
    [
        key_object("113038", image(1)),
        presentation_state(image(1), flip="Y"),
        image(2, PatientID="another"),
        image(2, PatientOrientation=["R", "F"]),
        image(2, picture=PICTURE * 0),
    ],
    ids=["rejected", "flipped", "two patients", "mirrored retake", "blank retake"],
)
def test_a_study_that_comes_to_be_refused_has_its_draft_withdrawn_once_until_it_is_mended(kind, late, tmp_path):
    site = kind(tmp_path)
    site.store(image(1))
    site.run()
    site.store(late)
    site.run(status=1)
    site.run(pref="0,1", status=1)
    assert len(site.drafts(STUDY)) == 2 and is_withdrawn(site.drafts(STUDY))
    site.delete(late.SOPInstanceUID)
    site.run()
    assert len(site.drafts(STUDY)) == 3 and subject(the_current(site.drafts(STUDY)))[0] == {f"{STUDY}.1"}


def test_an_image_that_is_rejected_and_sent_again_at_once_leaves_the_wrong_patient_a_withdrawal(pilot):
    pilot.store(image(1))
    pilot.run()
    pilot.store(key_object("113038", image(1)), image(2, PatientID="right"))
    pilot.run()
    first, withdrawal, last = pilot.drafts(STUDY)
    assert withdrawal.PatientID == first.PatientID and is_withdrawn([first, withdrawal])
    assert the_current(pilot.drafts(STUDY)) == last and last.PatientID == "right"


def test_a_deletion_is_noticed_in_the_oldest_of_many_studies(pilot, monkeypatch):
    monkeypatch.setattr("rrg.bridge.LATEST", 1)
    pilot.store(*(image(1, f"{STUDY}{number}") for number in range(10)))
    pilot.run()
    pilot.delete(f"{STUDY}0.1")
    pilot.run()
    assert [is_withdrawn(pilot.drafts(f"{STUDY}{number}")) for number in range(10)] == [True] + [False] * 9


def test_the_state_of_release_3_keeps_its_studies_watched_and_its_waiting_ones(pilot):
    pilot.store(image(1, "2.25.200"), image(1), reporter().document(image(1), "1,0").content, image(1, "2.25.300"))
    study = {"change": 2, "changed": False, "check_at": None, "instances": 1, "draft": "", "storing": False}
    studies = {"a": study, "b": study | {"change": 4, "changed": True}}
    pilot.path.write_text(json.dumps({"position": 4, "last": pilot.changes[-1], "arrivals": {}, "studies": studies}))
    pilot.run()
    assert [len(pilot.drafts(uid)) for uid in ("2.25.200", STUDY, "2.25.300")] == [0, 1, 1]
    pilot.delete(f"{STUDY}.1")
    pilot.run()
    assert is_withdrawn(pilot.drafts(STUDY))


@pytest.mark.parametrize("killed", [False, True])
def test_a_study_that_is_deleted_as_it_is_drafted_stays_deleted(pilot, killed):
    def delete_and_kill(request):
        if request.url.path == "/instances":
            pilot.delete(STUDY)
        elif killed and pilot.drafts(STUDY):
            pilot.before = lambda request: None
            raise KeyboardInterrupt

    pilot.store(image(1))
    pilot.before = delete_and_kill
    if killed:
        pytest.raises(KeyboardInterrupt, pilot.run)
    pilot.run()
    assert pilot.last == 2 and not pilot.instances


@pytest.mark.parametrize(
    "path, response, message",
    [
        ("/instances", httpx.Response(200, json={"Status": "FilteredOut"}), "did not store"),
        (f"/instances/{STUDY}.1-PHANTOM-0001/study", httpx.Response(403), "HTTP 403"),
        (f"/instances/{STUDY}.1-PHANTOM-0001/file", httpx.Response(500), "HTTP 500"),
    ],
)
def test_a_failure_holds_up_no_other_study_and_is_tried_again(pilot, caplog, path, response, message):
    def fail(request):
        return response if request.url.path == path and b"2.25.200" not in request.content else None

    pilot.store(image(1), image(1, "2.25.200"))
    pilot.before = fail
    pilot.run()
    bridge = pilot.bridge()  # a restart forgets nothing
    steps(bridge)
    assert message in caplog.text and caplog.text.count("stored a draft") == 1
    assert (len(pilot.drafts(STUDY)), len(pilot.drafts("2.25.200"))) == (0, 1)
    pilot.before = lambda request: None
    pilot.wait()
    steps(bridge)
    assert len(pilot.drafts(STUDY)) == 1


@pytest.mark.parametrize("studies", [1, 2, 3])
def test_a_replaced_database_is_read_from_its_start_however_far_its_feed_has_come(pilot, studies):
    pilot.store(image(1))
    pilot.run()
    pilot.replace_database()
    uids = [f"{STUDY}{number}" for number in range(studies)]
    pilot.store(*(image(1, uid) for uid in uids))
    pilot.run()
    assert [len(pilot.drafts(uid)) for uid in uids] == [1] * studies


def test_a_restored_backup_is_not_drafted_but_what_comes_after_it_is(pilot):
    pilot.store(image(1, "2.25.200"), image(2, "2.25.200"))
    backup = copy.deepcopy((pilot.instances, pilot.changes, pilot.last))
    pilot.path.unlink()
    pilot.run()
    pilot.store(image(1))
    pilot.run()
    pilot.instances, pilot.changes, pilot.last = backup
    pilot.store(image(1, "2.25.300"))
    pilot.run()
    assert [len(pilot.drafts(uid)) for uid in ("2.25.200", "2.25.300")] == [0, 1]


@pytest.mark.parametrize("since, drafted", [(None, [0, 0]), (0, [1, 1]), (1, [0, 1]), (99, [0, 0])])
def test_a_new_bridge_starts_at_the_end_of_the_feed_unless_asked(pilot, since, drafted):
    pilot.path.unlink()
    pilot.store(image(1), image(1, "2.25.200"))
    steps(Bridge(pilot.client, reporter(), pilot.path, since=since))
    pilot.store(image(1, "2.25.300"))
    pilot.run()
    assert [len(pilot.drafts(uid)) for uid in (STUDY, "2.25.200", "2.25.300")] == [*drafted, 1]


def test_a_bare_position_skips_the_older_studies_also_after_a_deletion(pilot):
    pilot.store(image(1), image(1, "2.25.200"))
    pilot.path.write_text("1\n")
    pilot.run()
    assert len(pilot.drafts("2.25.200")) == 1
    pilot.delete("2.25.200")
    pilot.run()
    assert not pilot.drafts(STUDY) and json.loads(pilot.path.read_text())["watched"] == {}
    pilot.path.write_text("[]")
    with pytest.raises(UserError, match="not a bridge's state"):
        pilot.bridge()


@pytest.mark.parametrize("survivors", [[0, 1], [1, 0], [0], [1]])
def test_two_bridges_that_draft_at_once_leave_one_current_draft_and_then_rest(pilot, survivors, monkeypatch):
    bridges = [Bridge(pilot.client, reporter(model), Path(f"{pilot.path}{model.name}"), since=0) for model in MODELS]

    def race(request):
        if request.url.path == "/instances":
            pilot.before = lambda request: None
            bridges[1].step()

    pilot.store(image(1))
    pilot.before = race
    bridges[0].step()
    assert len(pilot.drafts(STUDY)) == 2
    monkeypatch.setattr("rrg.bridge.random", random.Random(0))
    for _ in range(20):
        steps(*(bridges[index] for index in survivors))
    assert len(pilot.drafts(STUDY)) == 3 and the_current(pilot.drafts(STUDY))
