"""An export writes only what its head calls for, in its phrasebook's sentences, and holds no patient's words."""

import codecs
import csv
import io
import re
import shutil
from itertools import product

import numpy as np
import onnx
import pytest
import torch
from tiny import BOOK, SIZES, assert_sound, noise, refusal, succeed

import export
import infer
import train
from rrg import Reporter
from rrg.core.observations import LIKELY, POSSIBLE, UNDECIDED, UNLIKELY
from rrg.core.phrasebook import Details
from rrg.data.tables import write_csv
from rrg.reading.phrasebook import printed
from rrg.runtime.exported import read_description
from rrg.runtime.runner import CPU, Runner, open_session, ort

PIXELS, WEIGHTS = noise(9), np.array([[1, 0], [0.3, 0.7], [0, 1]], np.float32)
LINES = [printed(phrase) for phrase in BOOK]


def judged(model, folder, ids):
    """PyTorch's calls and details of all findings, on the features as this export rounds them."""
    backbone = onnx.utils.Extractor(onnx.load(folder / "encoder.onnx"))
    backbone.value_infos["features"] = onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, None)
    session = ort.InferenceSession(backbone.extract_model(["pixels"], ["features"]).SerializeToString(), None, [CPU])
    head, (features,) = model.findings, session.run(None, {"pixels": PIXELS.numpy()})
    scores = head(torch.tensor(features), ids)
    calls = head.calls(head.log_odds(scores), torch.tensor(WEIGHTS).expand(len(PIXELS), -1, -1))
    return calls.numpy(), head.sure_details(scores).tolist()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_drafts_are_sound_through_the_two_graphs_and_the_whole_one(precisions, whole, indications, precision):
    folder, model = precisions[precision], whole[1]
    ids, graphs = model.indication_ids(indications * 3), Runner(folder, "cpu")
    calls, details = judged(model, folder, ids)
    assert {*calls.flat} == {UNLIKELY, UNDECIDED, POSSIBLE, LIKELY}

    def check(study, at, tokens, given):
        assert given.tolist() == calls[study, at, :13].tolist()
        assert_sound(model.config, model.vocabulary.decode(tokens), calls[study, at].tolist(), details[study])

    for beam in (1, 4, 16):
        for study, reading in enumerate(graphs.read(PIXELS.numpy(), WEIGHTS, beam, model.longest, ids.numpy())):
            for at, found in enumerate(reading.hypotheses):
                check(study, at, found.ids, reading.calls[at])
    session = open_session(folder / "report.onnx", "cpu")
    for at, weights in enumerate(WEIGHTS):
        feeds = {"pixels": PIXELS.numpy(), "preference": np.tile(weights, (9, 1)), "indication": ids.numpy()}
        for study, outputs in enumerate(zip(*session.run(["tokens", "calls"], feeds), strict=True)):
            check(study, at, *outputs)


def test_no_precision_touches_the_phrasebooks_nodes_or_tables(precisions):
    def phrasebook(folder):
        cut = onnx.utils.Extractor(onnx.load(folder / "decoder.onnx")).extract_model
        graph = cut(["tokens", "parents", "brief", "past_state"], ["present_state"]).graph
        return [*graph.node], [*graph.initializer]

    assert phrasebook(precisions["fp32"]) == phrasebook(precisions["fp16"]) == phrasebook(precisions["int8"])


def drafts(folder):
    results = Reporter(folder, device="cpu", allow="polarity").batch(list(PIXELS[:, 0].numpy()), WEIGHTS.tolist())
    return [report for result in results for report in result.reports]


def written(folder):
    return {sentence for draft in drafts(folder) for sentence in re.split(r"(?<=\.) ", draft.report)}


def test_struck_sentences_never_come_once_it_is_exported_again_in_place(whole, tmp_path):
    folder = shutil.copytree(whole[0], tmp_path / "model")
    listed, arguments = folder / "phrasebook.txt", f"--run {whole[0].parent}/checkpoint.safetensors --out {folder}"
    assert written(folder) < set(LINES) and listed.read_text().splitlines() == LINES
    struck = written(folder) & {printed(one) for one in BOOK if one.denies or one.details != Details()}
    kept = [line for line in LINES if line not in struck]
    listed.write_text("\n".join(kept))
    assert len(struck) > 5

    line = refusal(infer, f"{folder}/test_input.png --model {folder}")
    assert "still writes what was struck" in line and line.endswith(f"--phrasebook {listed}")
    assert "keep it with --phrasebook" in refusal(export, arguments)
    succeed(export, f"{arguments} --phrasebook {listed}")
    assert written(folder) < set(kept) and listed.read_text().splitlines() == kept
    said = [[(one.stated, one.possible, one.undecided) for one in drafts(model)] for model in (folder, whole[0])]
    assert said[0] == said[1]
    old, new = read_description(whole[0]), read_description(folder)
    assert re.fullmatch(f"{old.id}-[0-9a-f]{{8}}", new.id) and new.sentences == len(kept)
    assert "keep it with --phrasebook" in refusal(export, arguments) and listed.read_text().splitlines() == kept


def as_cells(lines, delimiter, empty=0):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([line, *[""] * empty] for line in lines)
    return text.getvalue()


SAVED = {
    "Notepad": lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
    "Notepad's Unicode": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "big-endian": lambda lines: codecs.BOM_UTF16_BE + "\r\n".join(lines).encode("utf-16-be"),
    "an old Mac": lambda lines: "\r".join(lines).encode(),
    "Excel's CSV": lambda lines: as_cells(lines, ",").encode("utf-8-sig"),
    "cleared cells": lambda lines: as_cells(["", *lines, ""], ";", empty=2).encode("cp1252"),
    "Excel's Unicode text": lambda lines: "".join(f'"{line}"\t\r\n' for line in lines).encode("utf-16"),
    "sorted, with gaps": lambda lines: "\n\n".join(sorted(lines)).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_list_reads_as_people_save_it(whole, tmp_path, save):
    kept = tuple(one for one in BOOK if one.details.size != 2)
    (tmp_path / "list.txt").write_bytes(save(lines := [*map(printed, kept)]))
    assert export.with_sentences(whole[1], tmp_path / "list.txt").config.phrasebook == kept != BOOK
    assert any("," in line for line in lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line for line in LINES if "pneumothora" not in line.lower()], "can no longer state Pneumothorax"),
        ([printed(one) for one in BOOK if (one.states, one.hedged) != ("Edema", True)], "state a possible Edema"),
        ([*LINES[:2], "Dr Quill was called.", *LINES[2:]], "line 3 of"),
        ([f"# {LINES[0]}", *LINES[1:]], "line 1 of"),
        ([], "can no longer"),
    ],
)
def test_a_list_that_cannot_serve_is_refused(again, whole, tmp_path, lines, message):
    (tmp_path / "list.txt").write_text("\n".join(lines))
    assert message in refusal(export, f"{again} --phrasebook {tmp_path}/list.txt")
    assert (tmp_path / "model/SHA256SUMS").read_text() == (whole[0] / "SHA256SUMS").read_text()


def test_no_exported_file_holds_a_name_number_or_date_of_the_training_text(drawings, tmp_path):
    findings = [
        "Small left effusion, discussed with Dr. Quillfeather by phone at 14:35 on 03/17/2019. The lungs are clear.",
        "Mrs Ostrowska has no pneumothorax. MRN 88421907. Heart size is normal. Compared with 12 November 2018.",
        "Nodule in the right lung of Thaddeus Brightwater, born 1954-06-23. No pleural effusion, Dr Vanterpool.",
    ]
    impressions = ["Called 555-0142 and told Nurse Okonkwo.", "No acute disease. Signed by Marisol Etcheverry."]
    reasons = ["Cough. Patient Ostrowska, MRN 88421907", "Fever since 03/17/2019, ref. Dr Lindqvist, pager 7731905"]
    texts = [*product(findings, impressions, reasons)] * 3
    rows = [
        (drawings / f"images/{n:04d}/0.png", f"H{66120400 + n}", f"A{77310500 + n}", *x) for n, x in enumerate(texts)
    ]
    write_csv(tmp_path / "ris.csv", ("image", "patient_id", "accession", "findings", "impression", "indication"), rows)
    flags = f"{SIZES} --backbone resnet10 --backbone-depth 1 --weights random --steps 2 --sections both --indication"
    succeed(train, f"--stage mle --dataset custom --data {tmp_path}/ris.csv --run {tmp_path}/run {flags}")
    succeed(export, f"--run {tmp_path}/run --out {tmp_path}/model")

    private = "quillfeather ostrowska thaddeus brightwater vanterpool okonkwo marisol etcheverry lindqvist november "
    private += "phone 88421907 7731905 555-0142 14:35 03/17 1954-06 h661204 a773105 ris.csv"
    for file in (tmp_path / "model").iterdir():
        content = file.read_bytes().lower()
        assert not [word for word in private.split() if word.encode() in content], file.name
    vocabulary = read_description(tmp_path / "model").vocabulary
    assert {"cough", "fever", "effusion"} < {*vocabulary} and not re.search(r"\d", "".join(vocabulary))
    assert "Heart size is normal." in (tmp_path / "model/phrasebook.txt").read_text().splitlines()
