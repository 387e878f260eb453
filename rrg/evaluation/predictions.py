"""Pair a file of generated reports with a file of references, by id or by position, and never by luck."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, product
from pathlib import Path
from typing import NamedTuple

from rrg.core.errors import UserError
from rrg.data.manifests import chosen_report
from rrg.data.naming import USUAL, Naming
from rrg.data.studies import bare, rows_of
from rrg.data.tables import has_columns
from rrg.evaluation.report_files import PREDICTIONS, REFERENCES, Reports, read_reports
from rrg.evaluation.scoring import Text
from rrg.reading.language import language_warning
from rrg.reading.sections import parse

_HEADING_WORDS = {"finding", "findings", "impression", "impressions", "conclusion", "conclusions", "and"}

Key = tuple[str, str]  # a prediction's id and preference


class Pair(NamedTuple):
    id: str  # the line's number, where the files have none
    preference: str  # as the file has it where it has several for each study, else empty
    rows: tuple[int, int]  # in the file of predictions, and in that of references
    prediction: Text
    reference: Text


class Pairs(NamedTuple):
    pairs: list[Pair]  # in the predictions' order
    files: tuple[Reports, Reports]
    unsigned: int  # the studies that were left out for want of a reference
    reading: str  # which columns were taken, and how they were paired
    warnings: list[str]

    def column(self, *names: str) -> list[str]:
        """Each pair's cell, from the references or else from the predictions. Empty if neither has such a column."""
        for side in (1, 0):
            if cells := self.files[side].column(*names):
                return [cells[pair.rows[side]] for pair in self.pairs]
        return []


def align(predictions: Path, references: Path, cleaning: str, naming: Naming = USUAL) -> Pairs:
    if naming.id_column and not any(has_columns(path, [naming.id_column]) for path in (predictions, references)):
        raise UserError(f"neither {predictions} nor {references} has a column named {naming.id_column!r}")
    ours, theirs = read_reports(predictions, PREDICTIONS, naming), read_reports(references, REFERENCES, naming)
    warnings = ours.warnings + theirs.warnings
    columns = list(product(ours.ids().items(), theirs.ids().items()))[: 1 if naming.id_column else None]
    if columns:
        (our_header, our_ids), (their_header, their_ids) = max(columns, key=lambda two: _shared(two[0][1], two[1][1]))
        rows = _by_id(_predictions(ours, our_ids), _references(theirs, their_ids), theirs, their_header)
        how = " and ".join(map(repr, dict.fromkeys([our_header, their_header])))
        signed = {name for name, _ in rows}
        if unsigned := list(
            {name: row.where for name, row in zip(our_ids, ours.rows, strict=True) if name not in signed}.values()
        ):
            warnings.append(f"{len(unsigned):,} predictions have no reference, and are left out ({rows_of(unsigned)})")
    else:
        rows, how, unsigned = _by_position(ours, theirs), "position", []
        if ours.ids() or theirs.ids() or (any(ours.others()) and any(theirs.others())):
            warnings.append("the files share no ids, so reports are paired by position; --id-column names some")
    if not naming.id_column:
        _refuse_other_pairings(ours, theirs, list(rows.values()), by_id=bool(columns))

    texts = [(ours.texts[one], theirs.texts[other]) for one, other in rows.values()]
    warnings += _check_sides(texts, ours)
    if whole := sum(_holds_other_sections(text) for pair in texts for text in pair):
        warnings.append(f"only findings and impression are scored, though {whole:,} reports have other sections too")
        texts = [(_body(one), _body(other)) for one, other in texts]
    for path, side in zip((predictions, references), zip(*texts, strict=True), strict=True):
        warnings += (f"{path}: {doubt}" for doubt in _doubts(side))

    pairs, our_bodies, their_bodies = [], ours.bodies(), theirs.bodies()
    for ((name, preference), (one, other)), both in zip(rows.items(), texts, strict=True):
        bodies = (our_bodies[one], their_bodies[other]) if our_bodies and their_bodies else (None, None)
        pairs.append(Pair(name, preference, (one, other), *map(Text.of_text, both, (cleaning, cleaning), bodies)))
    reading = f"the {ours.taken} of {predictions} against the {theirs.taken} of {references}, paired by {how}"
    return Pairs(pairs, (ours, theirs), len(unsigned), reading, list(dict.fromkeys(warnings)))


def _shared(ours: list[str], theirs: list[str]) -> int:
    return len(set(map(bare, ours)) & set(map(bare, theirs)))


def _predictions(ours: Reports, ids: list[str]) -> dict[Key, int]:
    """Their rows. A study that failed may have been run again."""
    found: dict[Key, int] = {}
    for index, (row, name) in enumerate(zip(ours.rows, ids, strict=True)):
        if not name:
            raise UserError(f"{row.where} has no id, though other rows have; fill it in")
        failed = row.get("error") and not ours.texts[index]
        if not failed and found.setdefault((name, row.get("preference", "")), index) != index:
            raise UserError(f"{row.where} repeats an id; keep one prediction for each study")
    made = {name for name, _ in found}
    if unmade := [row.where for row, name in zip(ours.rows, ids, strict=True) if name not in made]:
        raise UserError(f"{ours.path}: inference failed on {rows_of(unmade)}; run again, or remove from both files")
    if len(set(map(bare, made))) < len(made):
        raise UserError(f"{ours.path} has ids that differ only in their zeros; give each study an id of its own")
    if len(made) == len(found):
        return {(name, ""): index for (name, _), index in found.items()}
    if len(made) * len({preference for _, preference in found}) != len(found):
        raise UserError(f"{ours.path} has several preferences, but not each of them for every study; add the rest")
    return found


def _references(theirs: Reports, ids: list[str]) -> dict[str, int]:
    """Their rows by bare id. A manifest may spread a study over rows, with its report on one of them or on all."""
    found: dict[str, int] = {}
    for index, (row, name, text) in enumerate(zip(theirs.rows, ids, theirs.texts, strict=True)):
        if text and not name:
            raise UserError(f"{row.where} has no id, though other rows have; fill it in")
        if text and theirs.texts[found.setdefault(bare(name), index)] != text:
            raise UserError(f"{row.where} gives its study a second, different report; keep one for each study")
    return found


def _by_id(made: dict[Key, int], wanted: dict[str, int], theirs: Reports, header: str) -> dict[Key, tuple[int, int]]:
    """A draft may be unsigned. But a reference needs its prediction, or a system could skip the hard studies."""
    drafted = {bare(name) for name, _ in made}
    if strays := [theirs.rows[row].where for name, row in wanted.items() if name not in drafted]:
        raise UserError(
            f"the column {header!r} of {theirs.path} has {len(strays):,} without a prediction ({rows_of(strays)}); "
            "remove those, or name another column of ids with --id-column"
        )
    if not wanted:
        raise UserError(f"{theirs.path} holds no report")
    return {key: (row, wanted[bare(key[0])]) for key, row in made.items() if bare(key[0]) in wanted}


def _by_position(ours: Reports, theirs: Reports) -> dict[Key, tuple[int, int]]:
    for file in (ours, theirs):
        if not file.ids() and (False, True) in pairwise(file.filled):  # a gap or an empty report, which shifts the rest
            raise UserError(
                f"{file.path} has an empty row after report {file.filled.index(False)} and no ids; "
                "delete the row, add an id column, or use a .txt, where a blank line is an empty report"
            )
    if len(ours.texts) != len(theirs.texts):
        raise UserError(
            f"{ours.path} has {len(ours.texts):,} reports but {theirs.path} has {len(theirs.texts):,}; "
            "give each the same studies in the same order, or give both an id column"
        )
    if ids := next(iter(ours.ids().values()), None):
        return {key: (row, row) for key, row in _predictions(ours, ids).items()}
    ids = next(iter(theirs.ids().values()), [])
    if len(set(ids)) < len(ours.texts):
        ids = [str(row + 1) for row in range(len(ours.texts))]
    return {(name, ""): (row, row) for row, name in enumerate(ids)}


def _refuse_other_pairings(ours: Reports, theirs: Reports, rows: list[tuple[int, int]], by_id: bool) -> None:
    """Two columns with the same values, one for each study, may be ids too. So they must agree with the pairs."""

    def columns(file: Reports) -> Iterator[tuple[str, list[str]]]:
        ids = file.ids()
        for header, cells in [*islice(ids.items(), 1), *(one for one in file.others().items() if one[0] not in ids)]:
            if not by_id or header.partition(":")[0] not in ("", "Unnamed"):  # ids overrule the row labels of pandas
                yield header, cells

    studies = len({other for _, other in rows})
    for (header, first), (_, second) in product(columns(ours), columns(theirs)):
        if _shared(first, second) >= studies and any(bare(first[one]) != bare(second[other]) for one, other in rows):
            raise UserError(
                f"the column {header or 'without a name'!r} of {ours.path} would pair its reports in another way; "
                "name the ids with --id-column, and head them alike in both files"
            )


def _check_sides(texts: list[tuple[str, str]], ours: Reports) -> Iterator[str]:
    """Unless its header says so, the column taken for the predictions may be a copy of the references."""
    same = sum(one == other for one, other in texts)
    prose = [
        header for header, cells in ours.others().items() if sum(one[-1:] == "." for one in cells) > len(cells) / 2
    ]
    if prose and not ours.header("own", "preference"):  # the latter is infer.py's output
        remedy = f"{ours.path} also has text in {prose[0]!r}; name the right column with {PREDICTIONS}"
        if same > len(texts) / 2:
            raise UserError(f"the {ours.taken} would be scored against its own text, and {remedy}")
        yield f"the {ours.taken} is scored, but {remedy}"
    if same == len(texts):
        yield "every prediction is the same as its reference; check that the two are not one text"


def _doubts(texts: Sequence[str]) -> Iterator[str]:
    if empty := sum(not text.strip() for text in texts):
        yield f"{empty} of {len(texts)} reports are empty, and are scored as such"
    if unparted := sum("indication" in parse(text) for text in texts):
        yield f"{unparted} reports are scored with their indication, as no heading marks the findings"
    if foreign := language_warning(texts):
        yield foreign


def _body(report: str) -> str:
    return chosen_report({"report": report}, "both").report


def _holds_other_sections(report: str) -> bool:
    whole, body = (set(re.findall(r"\w+", text.lower())) for text in (report, _body(report)))
    return bool(whole - body - _HEADING_WORDS)
