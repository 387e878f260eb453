"""The bridge beside a real Orthanc that storescu feeds. tests/documents/test_current_draft.py has the rarer faults."""

import io
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pydicom
import pytest
from checkout import ROOT
from dicom_tools import Archive, validated_sr, wait_for
from fake_dicom import dicom_bytes, key_object, make_dicom, phantom, presentation_state
from PIL import Image
from tiny import python

from rrg import Reporter
from rrg.bridge import Bridge, connect

MODEL = ROOT / "tests/release/fixtures/exports/paper"  # of two views
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
STORED, ALREADY, WITHDRAWN = "stored a draft", "has its draft already", "stored a withdrawal"

pytestmark = pytest.mark.slow


class Site:
    def __init__(self, archive):
        self.archive, self.log = archive, archive.folder / "bridge.log"

    @contextmanager
    def bridge(self, *options, since_0=False):
        """It always ends by a kill."""
        command = [sys.executable, "-m", "rrg", "bridge", "--url", self.archive.url, "--model", MODEL]
        command += ["--allow", "synthetic-model", *(["--since", "0"] if since_0 else [])]
        with self.log.open("w") as log:
            process = subprocess.Popen([*command, *options], stderr=log, cwd=self.archive.folder, env=ENVIRONMENT)
        try:
            self.wait("following")
            yield
        finally:
            process.kill()
            process.wait()

    def wait(self, text, count=1):
        wait_for(lambda: self.log.read_text().count(text) >= count, self.log.read_text)

    def delete(self, uid):
        (found,) = self.archive.client.post(f"{self.archive.url}/tools/lookup", content=uid).json()
        self.archive.client.delete(self.archive.url + found["Path"]).raise_for_status()

    def drafts(self, study):
        """Oldest first."""
        client = self.archive.client
        found = client.post_tools_find({"Level": "Instance", "Query": {"Modality": "SR", "StudyInstanceUID": study}})
        drafts = [pydicom.dcmread(io.BytesIO(client.get_instances_id_file(instance))) for instance in found]
        return sorted(drafts, key=lambda draft: draft.ContentDate + draft.ContentTime)


@pytest.fixture
def site(tmp_path):
    with Archive(tmp_path) as archive:
        yield Site(archive)


def image(study, **attributes):
    return make_dicom(phantom(), StudyInstanceUID=study, **attributes)


def named(sequence):
    return {element.value for element in sequence[0].iterall() if element.keyword == "ReferencedSOPInstanceUID"}


def test_a_study_keeps_one_current_draft_through_a_resend_a_late_view_and_its_deletion(site):
    frontal, lateral = image("2.25.101"), image("2.25.101", ViewPosition="LL")
    with site.bridge():
        site.archive.send(frontal)
        site.wait(STORED)
        (first,) = site.drafts("2.25.101")
        site.archive.send(frontal, image("2.25.102"))  # the second study shows when the feed has been read
        site.wait(STORED, 2)
        assert len(site.drafts("2.25.101")) == 1
        site.archive.send(lateral)
        site.wait(STORED, 3)
        site.delete(lateral.SOPInstanceUID)
        site.wait(STORED, 4)
    _, second, third = site.drafts("2.25.101")
    assert named(third.PredecessorDocumentsSequence) == {second.SOPInstanceUID}
    assert named(third.CurrentRequestedProcedureEvidenceSequence) == {frontal.SOPInstanceUID}
    assert named(second.PredecessorDocumentsSequence) == {first.SOPInstanceUID}
    assert named(second.CurrentRequestedProcedureEvidenceSequence) == {frontal.SOPInstanceUID, lateral.SOPInstanceUID}
    assert site.log.read_text().count("change ") == 4  # none for its own SRs


def test_the_demos_model_needs_leave_and_an_archives_old_studies_stay_as_they_are(site):
    refused = python(f"-m rrg bridge --url {site.archive.url} --model {MODEL} --state {site.archive.folder}/state")
    assert refused.returncode == 1 and "--allow synthetic-model" in refused.stderr.splitlines()[-1]
    signed, dose = (Reporter(MODEL, device="cpu").document(image(f"2.25.10{number}")).content for number in (2, 3))
    dose.SOPClassUID = pydicom.uid.XRayRadiationDoseSRStorage
    for report in (signed, dose):
        report.Manufacturer, report.VerificationFlag = "another", "VERIFIED"
    site.archive.send(image("2.25.101"))
    with site.bridge():
        site.archive.send(image("2.25.102"), signed, image("2.25.103"), dose)
        site.wait(STORED)
        site.wait("has a verified report")
    assert [len(site.drafts(f"2.25.10{number}")) for number in (1, 2, 3)] == [0, 1, 2]


def test_a_draft_is_withdrawn_when_its_only_image_is_deleted_rejected_or_flipped(site, tmp_path):
    images = [image(f"2.25.10{number}", SpecificCharacterSet="ISO_IR 144", PatientName="Иванов") for number in range(4)]
    with site.bridge():
        site.archive.send(*images)
        site.wait(STORED, 4)
        site.archive.send(presentation_state(images[3]))
        site.wait(ALREADY)
        site.delete(images[0].SOPInstanceUID)
        site.archive.send(key_object("113039", images[1]), presentation_state(images[2], rotation=180))
        site.wait(WITHDRAWN, 3)
    for number, reason in enumerate(["has no image", "rejection note", "[orientation]"]):
        draft, withdrawal = site.drafts(f"2.25.10{number}")
        assert named(withdrawal.PredecessorDocumentsSequence) == {draft.SOPInstanceUID}
        assert withdrawal.PatientName == "Иванов" and withdrawal.SeriesDescription.startswith("WITHDRAWN")
        withdrawal.save_as(tmp_path / "withdrawal.dcm")
        assert reason in str([item.get("TextValue") for item in withdrawal.ContentSequence])
    assert len(site.drafts("2.25.103")) == 1


@pytest.mark.parametrize("pause", [True, False], ids=["both are seen", "the old one is gone at once"])
def test_a_corrected_patient_gives_one_chain_with_a_withdrawal_in_the_wrong_record(site, pause, tmp_path):
    wrong = image("2.25.101", SOPInstanceUID="2.25.1", PatientID="wrong")
    with site.bridge():
        old = site.archive.client.post_instances(dicom_bytes(wrong))
        site.wait(STORED)
        site.archive.send(image("2.25.101", SOPInstanceUID="2.25.1", PatientID="right"))
        site.wait(WITHDRAWN, pause)
        site.archive.client.delete_instances_id(old["ID"])
        site.wait(STORED, 2)
    first, withdrawal, last = site.drafts("2.25.101")
    assert [one.PatientID for one in (first, withdrawal, last)] == ["wrong", "wrong", "right"]
    assert named(withdrawal.PredecessorDocumentsSequence) == {first.SOPInstanceUID}
    assert named(last.PredecessorDocumentsSequence) == {withdrawal.SOPInstanceUID}
    withdrawal.save_as(tmp_path / "withdrawal.dcm")
    assert "different patients" in validated_sr(tmp_path / "withdrawal.dcm") or not pause


def test_an_overwritten_image_and_a_deleted_draft_each_bring_a_new_draft(tmp_path):
    changes = [{}, {"PatientBirthDate": "19500101"}, {"PatientSex": "F"}, {"IssuerOfPatientID": "B"}]
    dataset = image("2.25.101")
    with Archive(tmp_path, OverwriteInstances=True) as archive, (site := Site(archive)).bridge():
        for count, change in enumerate([*changes, {"PixelData": phantom()[::-1].tobytes()}], start=1):
            dataset.update(change)
            archive.send(dataset)
            site.wait(STORED, count)
        archive.send(dataset)
        site.wait(ALREADY)
        site.delete(site.drafts("2.25.101")[-1].SOPInstanceUID)
        site.wait(STORED, 6)
        *_, before, last = drafts = site.drafts("2.25.101")
    assert len(drafts) == 5 and named(last.PredecessorDocumentsSequence) == {before.SOPInstanceUID}
    assert (last.PatientBirthDate, last.PatientSex, last.IssuerOfPatientID) == ("19500101", "F", "B")


def test_of_many_images_only_the_chosen_are_fetched_and_none_is_gzipped(site):
    images = [image("2.25.101", ContentTime=f"10{number:02}", PatientName="Müller") for number in range(30)]
    images.append(image("2.25.101", ViewPosition="LL", PatientName="Müller"))
    site.archive.send(*images)
    client, responses, reporter = connect(site.archive.url), [], Reporter(MODEL, device="cpu")
    client.event_hooks["response"].append(responses.append)
    bridge = Bridge(client, reporter, site.archive.folder / "state", since=0)
    wait_for(lambda: bridge.step() and site.drafts("2.25.101"))
    files = [response for response in responses if response.url.path.endswith("/file")]
    assert len(files) == 2 and not any("content-encoding" in response.headers for response in files)
    (draft,) = site.drafts("2.25.101")
    assert named(draft.CurrentRequestedProcedureEvidenceSequence) == {one.SOPInstanceUID for one in images[-2:]}
    assert reporter.document(images, earlier=[draft]).uid == draft.SOPInstanceUID


def test_nothing_is_lost_or_doubled_when_either_side_dies(site):
    state = site.archive.folder / "bridge.state"
    with site.bridge("--format", "tid1500"):
        site.archive.send(image("2.25.101"))
        site.archive.__exit__()  # before the study is stable, so that Orthanc will never announce it
        site.wait("waiting for Orthanc")
        site.archive.__enter__()
        wait_for(lambda: site.drafts("2.25.101"), site.log.read_text)
        site.archive.send(image("2.25.102"))  # the bridge is killed while this one waits
    site.archive.send(image("2.25.103"))
    with site.bridge("--format", "tid1500"):
        wait_for(lambda: site.drafts("2.25.102") and site.drafts("2.25.103"), site.log.read_text)
    state.unlink()  # as after a kill between storing a draft and noting it
    with site.bridge("--format", "tid1500", since_0=True):
        site.wait(ALREADY, 3)
    assert [len(site.drafts(f"2.25.10{number}")) for number in (1, 2, 3)] == [1, 1, 1]
    assert site.drafts("2.25.101")[0].ContentTemplateSequence[0].TemplateIdentifier == "1500"


def test_other_modalities_and_doubtful_images_are_left_alone_without_an_identifier(site):
    studies = {
        "no radiograph": image("2.25.101", Modality="CT", SOPClassUID=pydicom.uid.CTImageStorage),
        "other-body-part": image("2.25.102", BodyPartExamined="KNEE"),
        "lateral-only": image("2.25.103", ViewPosition="LL"),
        "blank": make_dicom(phantom() * 0, StudyInstanceUID="2.25.104"),
    }
    with site.bridge("--allow", "child"):
        site.archive.send(*studies.values(), image("2.25.105", PatientAge="010Y"))
        site.wait("change ", 5)
    log = site.log.read_text()
    assert log.count("left alone") == 4 and all(reason in log for reason in studies)
    assert [len(site.drafts(f"2.25.10{number}")) for number in range(1, 6)] == [0, 0, 0, 0, 1]
    identifiers = ["hantom", "PHANTOM", "2.25.", "1.2.826", "ACC-", "1970", *site.archive.client.get_studies()]
    assert not any(identifier in log for identifier in identifiers)


def test_a_study_that_is_deleted_just_before_its_draft_is_stored_stays_deleted(site, caplog):
    client = connect(site.archive.url)
    hook = lambda request: (request.method, request.url.path) == ("POST", "/instances") and site.delete("2.25.101")  # noqa: E731
    client.event_hooks["request"] = [hook]
    bridge = Bridge(client, Reporter(MODEL, device="cpu"), site.archive.folder / "state", since=0)
    caplog.set_level("INFO", "bridge")
    site.archive.send(image("2.25.101"))
    wait_for(lambda: bridge.step() and "was deleted" in caplog.text, lambda: caplog.text)
    bridge.step()
    assert client.get_instances() == [] and "WARNING" not in caplog.text


def test_a_rejected_draft_is_stored_once_the_filter_is_gone_and_a_new_database_is_read(tmp_path):
    script = tmp_path / "filter.lua"
    script.write_text('function ReceivedInstanceFilter(dicom) return dicom.Modality ~= "SR" end')
    with Archive(tmp_path, LuaScripts=[script.name]) as archive:
        site = Site(archive)
        with site.bridge():
            archive.send(image("2.25.101"))
            site.wait("did not store")
            assert STORED not in site.log.read_text()
            archive.__exit__()
            script.write_text("-- accepts everything")
            archive.__enter__()
            site.wait(STORED)
        archive.__exit__()
        shutil.rmtree(tmp_path / "archive")
        archive.__enter__()
        archive.send(*(image(f"2.25.20{number}") for number in range(5)))  # past the place in the old feed
        with site.bridge():
            site.wait(STORED, 5)


def test_a_drawn_study_gets_its_draft(site, tmp_path):
    for number in (0, 1):
        Image.fromarray(phantom()).save(tmp_path / f"{number}.png")
    paths = python(f"examples/drawn_study.py {tmp_path} {tmp_path}/study").stdout.split()
    views = [pydicom.dcmread(path) for path in paths]
    with site.bridge():
        site.archive.send(*views)
        site.wait(STORED)
    (draft,) = site.drafts(views[0].StudyInstanceUID)
    assert len(named(draft.CurrentRequestedProcedureEvidenceSequence)) == 2
