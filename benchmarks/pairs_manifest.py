"""Write the pairs set as a manifest, with each report's own indication and impression from IU X-Ray.

    python benchmarks/pairs_manifest.py data/pairs data/iu runs/pairs-manifest.csv

Splits, patients, image files and findings stay as they are. The file holds IU's text, so keep it out of the repository.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click

from rrg.cli import PATH, Command
from rrg.data.datasets import index_dataset
from rrg.data.iu import KAGGLE_REPORTS
from rrg.data.tables import read_rows, write_csv

COLUMNS = ("study_id", "patient", "split", "image", "indication", "findings", "impression")


@click.command(cls=Command, help=__doc__)
@click.argument("pairs", type=PATH)
@click.argument("iu", type=PATH)
@click.argument("out", type=PATH)
def main(pairs: Path, iu: Path, out: Path) -> None:
    sources = read_rows(pairs / "sources.csv", dict.fromkeys(["id", "patient", "iu_report_id"], ()))
    reports = read_rows(iu / KAGGLE_REPORTS, dict.fromkeys(["uid", "indication", "impression"], ()))
    source_of, report_of = {row["id"]: row for row in sources}, {f"CXR{row['uid']}": row for row in reports}
    rows = []
    for split, studies in index_dataset("custom", pairs.resolve(), views=1).splits.items():
        for study in studies:
            source = source_of[study.id]
            report = report_of[source["iu_report_id"].partition("_")[0]]
            text = report["indication"], study.report, report["impression"]
            rows.append((study.id, source["patient"], split, study.images[0], *text))
    write_csv(out, COLUMNS, rows)
    print(f"wrote {len(rows):,} studies to {out}")


if __name__ == "__main__":
    main()
