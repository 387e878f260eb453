"""Fetch the IU X-Ray archives, and unpack them without trusting them."""

import tarfile
import zlib
from pathlib import Path

from rrg.core.errors import UserError, first_line, log
from rrg.core.folders import atomic_folder

OPEN_I = "https://openi.nlm.nih.gov/imgs/collections"
IU_REPORTS, IU_IMAGES = "NLMCXR_reports.tgz", "NLMCXR_png.tgz"
MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES = 16 * 2**30, 100_000  # unpacked; IU's images take under 2 GB


def download_iu(folder: Path, base_url: str = OPEN_I) -> None:
    """Fetch the archives that are not there yet, and unpack the images."""
    import pooch

    log.info("IU X-Ray is from Open-i, U.S. National Library of Medicine, under CC BY-NC-ND 4.0")
    pooch.get_logger().setLevel("WARNING")
    for file in [file for file in (folder / IU_REPORTS, folder / IU_IMAGES) if not file.exists()]:
        url, by_hand = f"{base_url}/{file.name}", f"fetch it in a browser into {folder}"
        try:
            pooch.retrieve(url, None, file.name, folder, progressbar=True)
        except OSError as error:
            raise UserError(f"cannot download {url}: {first_line(error)}; run again, or {by_hand}") from error
        if not tarfile.is_tarfile(file):
            file.unlink()
            raise UserError(f"{url} sent something other than an archive; {by_hand}")
    unpack(folder / IU_IMAGES)


def unpack(archive: Path) -> None:
    """Into a folder named after the archive, unless that exists."""
    if not archive.with_suffix("").exists():
        log.info("unpacking %s", archive)
        with atomic_folder(archive.with_suffix("")) as scratch:
            extract(archive, scratch)


def extract(archive: Path, folder: Path) -> Path:
    try:
        with tarfile.open(archive) as tar:  # gzipped or not: some browsers take that layer off and keep the name
            size = 0
            for count, member in enumerate(tar, start=1):
                if (size := size + member.size) > MAX_ARCHIVE_BYTES or count > MAX_ARCHIVE_FILES:
                    raise UserError(f"{archive} unpacks to more than the limit; delete it and fetch it again")
                tar.extract(member, folder, set_attrs=False, filter="data")
            while tar.fileobj.read(2**16):  # gzip checks its checksum only at the very end
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise UserError(
            f"cannot unpack {archive}, which may be damaged or unsafe; delete it: {first_line(error)}"
        ) from error
    return folder
