"""From a study to an SR or a FHIR resource, through Reporter and infer.py, once and again."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
from checkout import ROOT
from dicom_tools import judged_in_node, validated_sr
from fake_dicom import dicom_bytes, key_object, make_dicom, phantom
from fhir.resources.R4B.diagnosticreport import DiagnosticReport
from PIL import Image
from pydicom import Dataset
from pydicom.sr.codedict import codes
from tiny import call, refusal, succeed

import infer
from rrg import Reporter, UserError
from rrg.core.observations import LIKELY, NO_FINDING, OBSERVATIONS, POSSIBLE, UNDECIDED
from rrg.core.search import Hypothesis
from rrg.core.vocabulary import SEPARATOR, Vocabulary
from rrg.documents.chain import Shelf
from rrg.documents.codes import OBSERVATIONS as OBSERVATION_CODES
from rrg.documents.report import DRAFT
from rrg.documents.sr import write_sr
from rrg.runtime import exported as exports
from rrg.runtime.runner import Reading, Runner

MODEL = ROOT / "tests/release/fixtures/exports/paper"
WORDS = (
    ".",
    SEPARATOR,
    "<unk>",
    "cough",
    "effusion",
    "fever",
    "large",
    "no",
    "pneumothorax",
    "cardiomegaly",
    "possible",
)
SAID = Vocabulary(WORDS).known(f"large effusion . no pneumothorax . {SEPARATOR} cardiomegaly .".split())
PARTS = {"findings": "Large effusion. No pneumothorax.", "impression": "Cardiomegaly."}
TEXT = " ".join(PARTS.values())
CHANCES = {"Cardiomegaly": 0.25, "Pneumothorax": 0.125, "Pleural Effusion": 0.75}
FORMATS = ["sr", "tid1500", "fhir"]


@pytest.fixture(autouse=True)
def given(monkeypatch):
    """A two-view model that always says TEXT. Returns the indication's ids of each study that it has read."""
    changes = {"vocabulary": WORDS, "observations": tuple(CHANCES), "indication": 3}
    changes |= {"objectives": ("bleu1", "f1"), "synthetic": False}
    description, seen = replace(exports.read_description(MODEL), **changes), []

    def read(self, pixels, weights, beam, max_length, indications):
        seen.extend(indications.tolist())
        return [Reading([Hypothesis(tuple(SAID), -1.0, True)] * len(weights), tuple(CHANCES.values()))] * len(pixels)

    monkeypatch.setenv("MPO_MODEL", str(MODEL))
    monkeypatch.setattr(exports, "read_description", lambda _: description)
    monkeypatch.setattr(Runner, "read", read)
    return seen


@pytest.fixture
def unsure(given, monkeypatch):
    """It states an effusion, hedges an urgent pneumothorax, and leaves the heart undecided."""
    description = replace(exports.read_description(MODEL), urgent={"Pneumothorax": 0.125, "Cardiomegaly": 0.3})
    said = Vocabulary(WORDS).known(f"large effusion . {SEPARATOR} possible pneumothorax .".split())
    calls = np.array([[UNDECIDED, POSSIBLE, LIKELY]])
    reading = Reading([Hypothesis(tuple(said), -1.0, True)], tuple(CHANCES.values()), calls=calls)
    monkeypatch.setattr(exports, "read_description", lambda _: description)
    monkeypatch.setattr(Runner, "read", lambda *_: [reading])


def view(number, position="PA", picture=None, **attributes):
    return make_dicom(
        phantom() if picture is None else picture, SOPInstanceUID=f"2.25.{number}", ViewPosition=position, **attributes
    )


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def predecessors(content):
    if isinstance(content, dict):
        return {item["valueReference"]["identifier"]["value"].split(":")[2] for item in content.get("extension", [])}
    named = (element for study in content.get("PredecessorDocumentsSequence", []) for element in study.iterall())
    return {element.value for element in named if element.keyword == "ReferencedSOPInstanceUID"}


def opened(path):
    return json.loads(path.read_text()) if path.suffix == ".json" else pydicom.dcmread(path)


def test_every_observation_has_a_code_of_its_own():
    assert tuple(OBSERVATION_CODES) == OBSERVATIONS[:NO_FINDING]
    assert len({code[0] for code in OBSERVATION_CODES.values()}) == NO_FINDING
    assert OBSERVATION_CODES["Pleural Effusion"] == codes.SCT.PleuralEffusion[:3]


def test_the_sr_has_the_parts_and_the_stated_findings_with_their_probabilities(tmp_path):
    path = write_sr(Reporter().document([view(1), view(2, "LL")]).content, tmp_path)
    assert all(text in validated_sr(path) for text in (DRAFT, TEXT))
    items = pydicom.dcmread(path).ContentSequence
    texts = {item.ConceptNameCodeSequence[0].CodeMeaning: item.get("TextValue") for item in items}
    assert (texts["Narrative Summary"], texts["Findings"], texts["Impression"]) == (TEXT, *PARTS.values())
    stated = {
        item.ConceptCodeSequence[0].CodeValue: item.ContentSequence[0].MeasuredValueSequence[0].NumericValue
        for item in items
        if item.ValueType == "CODE"
    }
    assert stated == {"8186001": 0.25, "60046008": 0.75}


def test_tid1500_is_read_back_as_a_measurement_report(tmp_path):
    path = write_sr(Reporter().document([view(1), view(2, "LL")], format="tid1500").content, tmp_path)
    assert all(f'"{text}"' in validated_sr(path) for text in (DRAFT, TEXT, PARTS["impression"]))
    report = highdicom.sr.srread(path)
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    _, *groups = report.content.get_image_measurement_groups()
    stated = {group.finding_type.value: group.get_measurements()[0].value for group in groups}
    assert stated == {"8186001": 0.25, "60046008": 0.75}
    assert [image.referenced_sop_instance_uid for image in groups[0].source_images] == ["2.25.1", "2.25.2"]


@pytest.mark.parametrize("form", ["sr", "tid1500"])
@pytest.mark.parametrize("said", [SAID, SAID[3:6]], ids=["findings", "normal"])
def test_an_sr_is_valid_without_probabilities_or_findings_and_with_a_predecessor(form, said, monkeypatch, tmp_path):
    reporter = Reporter()
    reporter._description = replace(reporter._description, observations=())
    monkeypatch.setattr(Runner, "read", lambda *_: [Reading([Hypothesis(tuple(said), -1.0, True)])])
    first = reporter.document(view(1), "1,0", format=form)
    dump = validated_sr(write_sr(reporter.document(view(1), format=form, earlier=[first.content]).content, tmp_path))
    assert "Predecessor" in dump and "Probability" not in dump and ("60046008" in dump) == (said == SAID)


def test_fhir_has_the_parts_and_findings_and_every_reference_resolves():
    report = Reporter().document(view(1), format="fhir").content
    DiagnosticReport.model_validate_json(json.dumps(report))
    contained = {f"#{resource['id']}": resource for resource in report["contained"]}
    results = [contained.pop(result["reference"]) for result in report["result"]]
    assert {result["device"]["reference"] for result in results} == set(contained) == {"#model"}
    assert {one["id"]: one["valueString"] for one in results if "valueString" in one} == {"report": TEXT, **PARTS}
    stated = {
        one["valueCodeableConcept"]["coding"][0]["code"]: one["component"][0]["valueQuantity"]["value"]
        for one in results
        if "component" in one
    }
    assert stated == {"8186001": 0.25, "60046008": 0.75}
    assert [code["text"] for code in report["conclusionCode"]] == ["Cardiomegaly", "Pleural Effusion"]
    assert report["identifier"] == [{"system": "urn:ietf:rfc:3986", "value": f"urn:uuid:{report['id']}"}]
    assert report["conclusion"] == TEXT and '"#"' not in json.dumps(report)


URGENT, UNDECIDED_LINE = "URGENT: read this study first, for Pneumothorax", "UNDECIDED: Cardiomegaly"


@pytest.mark.parametrize("form", ["sr", "tid1500"])
def test_an_sr_codes_a_possible_finding_only_as_suspected_and_shows_what_is_urgent_and_undecided(
    form, unsure, tmp_path
):
    path = write_sr(Reporter().document(view(1), format=form).content, tmp_path)
    dump = validated_sr(path)
    (pneumothorax,), (effusion,) = (
        [line for line in dump.splitlines() if code in line] for code in ("36118008", "60046008")
    )
    assert '(415684004,SCT,"Suspected")=(36118008' in pneumothorax and '(121071,DCM,"Finding")=(60046008' in effusion
    assert dump.index(URGENT) < dump.index("Large effusion.") < dump.index(UNDECIDED_LINE)
    assert pydicom.dcmread(path).SeriesDescription.startswith("URGENT: ")


def test_fhir_codes_a_possible_finding_only_as_suspected_and_shows_what_is_urgent_and_undecided(unsure):
    report = Reporter().document(view(1), format="fhir").content
    DiagnosticReport.model_validate_json(json.dumps(report))
    (hedged,) = (one for one in report["contained"] if "36118008" in json.dumps(one))
    assert (hedged["code"]["coding"][0]["display"], hedged["valueCodeableConcept"]["text"]) == (
        "Suspected",
        "Possible Pneumothorax",
    )
    assert [code["text"] for code in report["conclusionCode"]] == ["Pleural Effusion"]
    assert [one["coding"][0]["code"] for one in report["category"]] == ["RAD", "UR"]
    shown = base64.b64decode(report["presentedForm"][0]["data"]).decode()
    assert shown.startswith(URGENT) and UNDECIDED_LINE in shown and UNDECIDED_LINE in report["text"]["div"]


def test_a_draft_that_is_not_urgent_says_nothing_of_urgency():
    sr, resource = (Reporter().document(view(1), format=form).content for form in ("sr", "fhir"))
    assert "urgent" not in (sr.to_json() + json.dumps(resource)).lower()


def test_text_leads_with_what_is_urgent_and_json_has_the_accession(unsure, tmp_path):
    view(1).save_as(tmp_path / "a.dcm")
    lines = succeed(infer, f"{tmp_path}/a.dcm").stdout.splitlines()
    assert lines == [URGENT, "FINDINGS: Large effusion.", "IMPRESSION: Possible pneumothorax.", UNDECIDED_LINE]
    batch = succeed(infer, f"{tmp_path} --format text").stdout
    assert batch.startswith(f"2.25.1234567890: {URGENT}\n") and UNDECIDED_LINE in batch
    (record,) = records(succeed(infer, str(tmp_path)))
    assert [record[key] for key in ("possible", "urgent", "undecided")] == [["Pneumothorax"]] * 2 + [["Cardiomegaly"]]
    assert record["accession"] == "ACC-0001" and Reporter()(phantom()).accession is None


@pytest.mark.slow
def test_a_fhir_server_keeps_a_signed_report_and_finds_a_predecessor_and_what_is_urgent(request, tmp_path):
    first = Reporter().document(view(1), format="fhir")
    request.getfixturevalue("unsure")
    second = Reporter().document(view(1), "1,0", format="fhir", earlier=[first.content])
    third = Reporter().document([], format="fhir", earlier=[first.content, second.content])
    (tmp_path / "all.json").write_text(json.dumps([first.content, second.content, third.content]))
    stored = judged_in_node("fhir.cjs", tmp_path / "all.json")
    uids = {name: [one["identifier"][0]["value"][9:] for one in found] for name, found in stored.items()}
    assert [one["status"] for one in stored["all"]] == ["final"] * 3
    assert (uids["older"], uids["urgent"]) == ([first.uid, second.uid], [second.uid])
    assert Reporter().document(view(1), "1,0", format="fhir", earlier=stored["all"]).uid == second.uid


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "change",
    [
        {"IssuerOfPatientID": "B"},
        {"PatientBirthDate": "19500101"},
        {"PatientSex": "F"},
        {"StudyDate": "20240507"},
        {"picture": phantom()[::-1]},
        {"PhotometricInterpretation": "MONOCHROME1"},
    ],
    ids=lambda change: min(change),
)
def test_a_change_under_the_same_uids_gets_one_new_draft(form, change, tmp_path):
    (tmp_path / "in").mkdir()
    paths = []
    for image in (view(1), view(1, **change), view(1, **change)):
        image.save_as(tmp_path / "in/a.dcm")
        paths += [
            Path([*one.values()][-1])
            for one in records(succeed(infer, f"{tmp_path}/in --format {form} --out {tmp_path}/out --allow polarity"))
        ]
    old, new = paths
    assert predecessors(opened(new)) == {old.stem}
    assert Reporter(allow="polarity").document(view(1, **change), format=form, earlier=[opened(old)]).uid == new.stem


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("release", [2, 3])
def test_a_released_draft_stands_until_its_patient_is_corrected(form, release, monkeypatch):
    monkeypatch.undo()
    folder = ROOT / f"tests/release/fixtures_{release}"
    reporter, image, (path,) = (
        Reporter(folder / "exports/findings"),
        pydicom.dcmread(folder / "frontal.dcm"),
        (folder / "drafts" / form).iterdir(),
    )
    assert reporter.document(image, "0,1", format=form, earlier=[opened(path)]).uid == path.stem
    image.IssuerOfPatientID = "B"
    assert predecessors(reporter.document(image, "0,1", format=form, earlier=[opened(path)]).content) == {path.stem}


@pytest.mark.parametrize("form", FORMATS)
def test_a_withdrawal_states_nothing_and_stands_until_an_image_comes(form, tmp_path):
    reporter, rejected = Reporter(), [view(1), key_object("113038", view(1))]
    earlier = [(first := reporter.document(view(1), format=form)).content]
    earlier.append((second := reporter.document(rejected, format=form, earlier=earlier)).content)
    assert second.report.warning_codes == ("withdrawn",) and predecessors(second.content) == {first.uid}
    if form == "fhir":
        DiagnosticReport.model_validate_json(shown := json.dumps(second.content))
        assert (second.content["status"], second.content["subject"]) == ("cancelled", first.content["subject"])
    else:
        shown = validated_sr(write_sr(second.content, tmp_path))
    assert "rejection note" in shown and "PHANTOM-0001" in shown and "60046008" not in shown
    assert reporter.document([], format=form, earlier=earlier).uid == second.uid
    assert predecessors(reporter.document(view(2), format=form, earlier=earlier).content) == {second.uid}
    for study, options in [
        (view(3, "LL", StudyInstanceUID="2.25.9"), {}),
        ("absent.dcm", {}),
        (view(1), {"indication": 1}),
    ]:
        with pytest.raises(UserError):
            reporter.document(study, format=form, earlier=earlier[:1], **options)


def test_a_refused_part_of_a_study_withdraws_no_draft_on_another_part(tmp_path):
    for name, dataset in {"a": view(1), "b": view(2, "LL"), "note": key_object("113001", view(1))}.items():
        dataset.save_as(tmp_path / f"{name}.dcm")
    (tmp_path / "all.csv").write_text("image\nb.dcm\na.dcm")
    options = f"--format sr --out {tmp_path}/out"
    succeed(infer, f"{tmp_path}/a.dcm {options}")
    assert "lateral-only" in refusal(infer, f"{tmp_path}/b.dcm {options}")
    assert "1 of 2" in refusal(infer, f"{tmp_path}/all.csv {options}") and len(list((tmp_path / "out").iterdir())) == 1
    assert "is withdrawn" in call(infer, f"{tmp_path}/a.dcm {tmp_path}/note.dcm {options}").stderr
    assert len(list((tmp_path / "out").iterdir())) == 2


@pytest.mark.parametrize("name", ["copy.dcm", "IM0001", "DRAFT.JSON"])
@pytest.mark.parametrize("syntax", ["ImplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian", "utf-8", "utf-16"])
def test_a_draft_that_was_copied_in_by_hand_is_found_among_others_that_stay_unparsed(
    name, syntax, tmp_path, monkeypatch
):
    form, out = "fhir" if "utf" in syntax else "sr", tmp_path / "out"
    for number in (1, 2):
        view(number, StudyInstanceUID=f"2.25.1{'0' * number}").save_as(tmp_path / f"{number}.dcm")
    (other,) = records(succeed(infer, f"{tmp_path}/2.dcm --format {form} --out {out}"))
    draft = Reporter().document(tmp_path / "1.dcm", format=form)
    if form == "fhir":
        (out / name).write_text(json.dumps(draft.content, indent=2), encoding=syntax)
    else:
        draft.content.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
        draft.content.save_as(out / name, enforce_file_format=True)
    shutil.copy(tmp_path / "1.dcm", out)
    (out / "half.dcm").write_bytes((out / name).read_bytes()[:700])
    parsed, parse = [], Shelf._lineage
    monkeypatch.setattr(Shelf, "_lineage", lambda self, path: parsed.append(str(path)) or parse(self, path))
    same, new = (
        records(succeed(infer, f"{tmp_path}/1.dcm --format {form} --out {out} --pref {pref}"))[0][form]
        for pref in ("1,1", "1,0")
    )
    assert same == str(out / name) and predecessors(opened(Path(new))) == {draft.uid} and other[form] not in parsed


def test_fhir_from_plain_images_names_its_study_and_replaces_no_namesake(tmp_path):
    for patient, pixels in {"a": phantom(), "b": phantom(90)}.items():
        (tmp_path / patient).mkdir()
        Image.fromarray(pixels).save(tmp_path / patient / "frontal.png")
        succeed(infer, f"{tmp_path}/{patient}/frontal.png --format fhir --out {tmp_path}/out")
    first, second = map(opened, (tmp_path / "out").iterdir())
    DiagnosticReport.model_validate_json(json.dumps(first))
    assert first["imagingStudy"][0]["identifier"] == {"value": "frontal"}
    assert not predecessors(first) | predecessors(second)
    (tmp_path / "all.csv").write_text("id,image\nx,a/frontal.png\ny,a/frontal.png")
    x, y = records(succeed(infer, f"{tmp_path}/all.csv --format fhir"))
    assert x["id"] != y["id"] and y["imagingStudy"][0]["identifier"] == {"value": "y"}


def test_text_and_json_give_the_parts(tmp_path):
    view(1).save_as(tmp_path / "a.dcm")
    lines = succeed(infer, f"{tmp_path}/a.dcm").stdout.splitlines()
    assert lines == ["FINDINGS: Large effusion. No pneumothorax.", "IMPRESSION: Cardiomegaly."]
    (record,) = records(succeed(infer, str(tmp_path)))
    assert (record["report"], record["sections"]) == (TEXT, PARTS)


@pytest.mark.parametrize("form", FORMATS)
def test_the_uid_follows_the_images_the_model_and_the_preference(form, tmp_path):
    reporter, study = Reporter(), [view(1), view(2, "LL"), view(3), view(4, Modality="CT")]
    study[0].save_as(tmp_path / "a.dcm")

    def uid(images, pref="1,1", **options):
        return reporter.document(images, pref, format=form, **options).uid

    same = {uid(study), uid(study[::-1], (0.5, 0.5)), uid([dicom_bytes(study[1]), tmp_path / "a.dcm"])}
    others = [uid(study[0]), uid(study, "1,0"), uid(study, indication="cough"), uid(view(1, PatientID="corrected"))]
    reporter.model["hash"] = "another"
    assert len(same) == 1 and len({*same, *others, uid(study)}) == 6


def test_a_uid_is_the_same_in_every_release():
    reporter = Reporter()
    reporter.model["hash"] = "ab" * 32
    assert reporter.document(view(1), format="fhir").uid == "def0e79c-ce7b-56db-917c-6bf431f47ded"


@pytest.mark.parametrize("form", FORMATS)
def test_a_draft_replaces_only_our_current_drafts_on_its_study(form):
    reporter = Reporter()
    first = reporter.document(view(1), format=form)
    second = reporter.document(view(1), "1,0", format=form, earlier=[first.content])
    elsewhere = reporter.document(view(5, StudyInstanceUID="2.25.9"), format=form).content
    signed = reporter.document(view(1), "0,1", format=form).content
    signed.update({"status": "final"} if form == "fhir" else {"VerificationFlag": "VERIFIED"})
    earlier = [first.content, second.content, elsewhere, signed, view(1), None]
    third = reporter.document([view(1), view(2, "LL")], format=form, earlier=earlier)
    assert [predecessors(one.content) for one in (first, second, third)] == [set(), {first.uid}, {second.uid}]


@pytest.mark.parametrize("form", FORMATS)
def test_a_restarted_batch_does_only_what_is_left(form, given, tmp_path):
    (tmp_path / "in").mkdir()
    for number in (1, 2, 3):
        view(number, StudyInstanceUID=f"2.25.10{number}").save_as(tmp_path / "in" / f"{number}.dcm")
    command, key = f"{tmp_path}/in --format {form} --out {tmp_path}/out", "fhir" if form == "fhir" else "sr"
    paths = [Path(record[key]) for record in records(succeed(infer, f"{command} --pref 1,0 --pref 0,1"))]
    kept = paths[2].read_bytes()
    for lost in paths[3:]:
        lost.unlink()
    (tmp_path / "out" / f"stray{paths[0].suffix}").write_text("no document")
    given.clear()
    again = succeed(infer, f"{command} --pref 1,0 --pref 0,1")
    assert len(given) == 2 and "skipped 1 " in again.stderr and paths[2].read_bytes() == kept
    assert len(list((tmp_path / "out").iterdir())) == 7 and not any(predecessors(opened(path)) for path in paths)

    view(4, "LL", StudyInstanceUID="2.25.101").save_as(tmp_path / "in" / "late.dcm")
    (late, _) = records(succeed(infer, f"{command} --pref 1,0 --pref 0,1"))
    assert predecessors(opened(Path(late[key]))) == {paths[0].stem, paths[1].stem}


def test_one_study_twice_gives_one_file_and_the_reporters_uid(tmp_path):
    view(1).save_as(tmp_path / "a.dcm")
    first, second = (records(succeed(infer, f"{tmp_path}/a.dcm --format sr --out {tmp_path}/out")) for _ in range(2))
    assert first == second and [path.stem for path in (tmp_path / "out").iterdir()] == [
        Reporter().document(view(1)).uid
    ]


def test_a_bad_study_does_not_stop_a_batch_of_documents(tmp_path):
    Image.fromarray(phantom()).save(tmp_path / "plain.png")
    view(1).save_as(tmp_path / "a.dcm")
    (tmp_path / "all.csv").write_text("image\nmissing.dcm\nplain.png\na.dcm")
    missing, plain, sound = records(call(infer, f"{tmp_path}/all.csv --format tid1500 --out {tmp_path}/out"))
    assert "cannot read" in missing["error"] and "needs DICOM" in plain["error"] and Path(sound["sr"]).exists()
    with pytest.raises(UserError, match="one of sr, tid1500, fhir"):
        Reporter().document(view(1), format="pdf")


def test_the_indication_is_the_given_one_or_else_the_headers(given):
    request, code = Dataset(), Dataset()
    code.CodeMeaning = "Fever"
    request.ReasonForRequestedProcedureCodeSequence = [code]
    reporter, reasoned = Reporter(), view(1, ReasonForTheRequestedProcedure="Cough, fever")
    reports = [
        reporter(reasoned),
        reporter(reasoned, indication="Fever?"),
        reporter(reasoned, indication=""),
        reporter(view(1, RequestAttributesSequence=[request])),
        reporter(phantom()),
        reporter(phantom(), indication="Husten"),
    ]
    assert given == [[4, 6, 0], [6, 0, 0], [0, 0, 0], [6, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert [report.indication for report in reports[:3]] == ["Cough, fever", "Fever?", ""]
    assert ["unknown-indication" in report.warning_codes for report in reports] == [False] * 5 + [True]
    with pytest.raises(UserError, match="string or None"):
        reporter(phantom(), indication=np.nan)


def test_infer_takes_the_indication_from_the_flag_or_the_manifest(given, tmp_path):
    view(1, ReasonForTheRequestedProcedure="effusion").save_as(tmp_path / "a.dcm")
    (tmp_path / "all.csv").write_text("id,image,indication\n1,a.dcm,cough\n2,a.dcm,")
    succeed(infer, f"{tmp_path}/a.dcm --indication fever")
    succeed(infer, f"{tmp_path}/all.csv")
    assert [ids[0] for ids in given] == [6, 4, 5]
    assert "manifest's column" in refusal(infer, f"{tmp_path}/all.csv --indication fever")
