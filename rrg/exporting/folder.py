"""What an export holds beside its graphs, and a copy of an export at other operating points. Neither needs PyTorch."""

import hashlib
import json
import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from scipy.special import logit

from rrg.core.errors import UserError
from rrg.core.files import write_bytes, write_json, write_text
from rrg.core.folders import atomic_folder
from rrg.core.preference import uniform
from rrg.core.vocabulary import END, Vocabulary, indication_ids, indication_words
from rrg.data.synthetic import FAINT, Finding, draw
from rrg.exporting.card import checks_of, model_card
from rrg.imaging.views import read_views
from rrg.reading.text import readable
from rrg.runtime import exported
from rrg.runtime.exported import Description
from rrg.runtime.runner import Runner, open_session

HAZE = [Finding("effusion", "left", FAINT)]  # only a clinical preference names it, as the demo and the page show


def complete(folder: Path, graphs: Runner, description: Description, card: str) -> None:
    _write_test_case(folder, graphs, description)
    write_json(folder / exported.DESCRIPTION, description.to_json())
    write_text(folder / exported.CARD, card)
    exported.write_checksums(folder)


def retuned(
    source: Path,
    out: Path,
    *,
    ceiling: Sequence[float],
    unfamiliarity_limit: float,
    notes: Sequence[str],
    urgent: Mapping[str, float] | None = None,
    counts: Mapping[str, Mapping[str, int]] | None = None,
) -> Description:
    """Write the export `source` to `out` with these values. `notes` are Markdown, and take the place of its scores.

    `urgent` has the probability from which a finding marks a study, and `counts` what that mark did where it was set.
    """
    old, digest = exported.read_description(source), exported.verify(source)
    if not old.ceiling:
        raise UserError(f"{source} has no thresholds that can be set; export a model of the default recipe")
    if out.resolve() == source.resolve():
        raise UserError(f"{out} is the export that is tuned, which stays as it is; choose another folder")
    exported.check_replaceable(out, old.synthetic)
    values: dict[str, Any] = {"ceiling": np.array(ceiling, "f").tolist(), "unfamiliarity_limit": unfamiliarity_limit}
    values["urgent"] = old.urgent | dict(urgent or {})
    kept = {name: found for name, found in old.training.get("urgent", {}).items() if name not in (urgent or {})}
    values["training"] = old.training | {"urgent": kept | dict(counts or {})}
    new = replace(old, id=f"{old.id}-tuned-{hashlib.sha256(f'{digest} {values}'.encode()).hexdigest()[:8]}", **values)
    flagged = logit([new.urgent.get(name, 1) for name in new.observations]).clip(max=1e3)
    edits = {"findings.ceiling": new.ceiling} | ({"findings.urgent": flagged} if old.sentences else {})

    with atomic_folder(out) as folder:
        for name in (exported.PREPROCESS, exported.DECODER, *[exported.PHRASEBOOK] * bool(old.sentences)):
            shutil.copyfile(source / name, folder / name)
        for name in (exported.ENCODER, exported.WHOLE):
            model = onnx.load(source / name)
            for ending, first in edits.items():
                (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith(ending))
                array = np.array([*first, *onnx.numpy_helper.to_array(tensor)[len(first) :]], "f")
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
            for entry in model.metadata_props:
                entry.value = json.dumps(new.to_json()[entry.key])
            onnx.save(model, folder / name)
        scores = ["Tuned at a site, so the first export's scores no longer hold.", "", *notes]
        complete(folder, Runner(folder, "cpu"), new, model_card(new, scores, checks_of(source)))
    return new


def made_up_indications(vocabulary: Sequence[str], length: int) -> list[str]:
    """Three in a model's own words: one that fills half of its `length`, one that overfills it, and an empty one."""
    words, rng = [token for token in vocabulary if indication_words(token) == [token]], random.Random(0)
    return [", ".join(rng.choices(words, k=count)).upper() for count in ((length + 1) // 2, 2 * length, 0)]


def _write_test_case(folder: Path, graphs: Runner, description: Description) -> None:
    """A drawn chest and its report, which must be the same by infer.py's route and by another host's."""
    preprocess, searching = (open_session(folder / name, "cpu") for name in (exported.PREPROCESS, exported.WHOLE))
    weights = np.array([uniform(len(description.objectives))], np.float32)
    vocabulary = Vocabulary(description.vocabulary)
    indication = made_up_indications(description.vocabulary, description.indication)[0]
    ids = indication_ids([indication], vocabulary, description.indication)
    for seed in range(2, 3 if description.precision == "fp32" else 7):  # coarse rounding can tip a near tie
        image = draw(HAZE, 320, random.Random(seed))
        pixels = read_views([image], description.views, description.preprocessing).pixels[None]
        (reading,) = graphs.read(pixels, weights, description.beam, description.max_length, ids)
        (found,) = reading.hypotheses
        feeds = {"pixels": pixels, "preference": weights, "indication": ids}
        ((tokens,),) = searching.run(["tokens"], {port.name: feeds[port.name] for port in searching.get_inputs()})
        if tuple(tokens[tokens != END]) == found.ids:
            break
    else:
        raise UserError(f"{exported.WHOLE} and the two graphs write different reports, so nothing was written")
    if not np.array_equal(preprocess.run(None, {"image": np.asarray(image)})[0], pixels[0, 0]):
        raise UserError(f"{exported.PREPROCESS} and this version of Pillow give other pixels, so nothing was written")

    expected = {"preference": weights[0].tolist(), "tokens": found.ids, "score": found.score}
    expected["report"] = readable(vocabulary.decode(found.ids))
    if description.indication:
        expected["indication"] = indication
    seen = {"findings": reading.findings, "unfamiliarity": reading.unfamiliarity}
    seen["calls"] = None if reading.calls is None else reading.calls[0].tolist()
    expected |= {name: value for name, value in seen.items() if value is not None}
    image.save(folder / exported.TEST_IMAGE)
    write_bytes(folder / exported.TEST_PIXELS, pixels.tobytes())
    write_json(folder / exported.TEST_EXPECTED, expected)
