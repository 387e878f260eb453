"""The Node example and the browser page, against rrg.Reporter."""

import json
import shutil
import struct
import subprocess
import tempfile
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from fake_dicom import phantom
from imagecodecs import png_encode
from PIL import ExifTags, Image
from tiny import ROOT, call, noise, succeed, tiny_model

import export
import infer
from rrg import Reporter
from rrg.core.vocabulary import Vocabulary
from rrg.documents.report import headlines, stated
from rrg.imaging.images import is_negative, read_image
from rrg.reading.text import readable
from rrg.runtime import regions
from rrg.runtime.exported import read_description, write_checksums

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"
EARLIER = ROOT / "tests/release/fixtures_3/exports"
FLAWS = ["colour", "few-pixels", "low-contrast", "polarity"]
ALLOW = [word for code in FLAWS for word in ("--allow", code)]
CALLS = ("stated", "possible", "undecided", "urgent")


def installed(example, program):
    if not (shutil.which(program) and (EXAMPLES / example / "node_modules/pngjs").is_dir()):
        pytest.skip(f"needs {program}, and `npm install` in examples/{example}")
    return shutil.which(program)


def node(*arguments):
    command = [installed("node", "node"), EXAMPLES / "node/report.mjs", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_same_draft(draft, expected):
    assert draft["report"] == expected.report != ""
    assert sorted(draft["warnings"]) == sorted(expected.warnings)
    assert draft["findings"] == pytest.approx(expected.findings, abs=draft.get("rounding", 1e-4))
    assert [tuple(draft[name]) for name in CALLS] == [getattr(expected, name) for name in CALLS]


def reporter_of(folder):
    return Reporter(folder, device="cpu", allow=FLAWS)


def altered(folder, tmp_path, **fields):
    """A sound copy of an export, with other fields in its description."""
    folder = shutil.copytree(folder, tmp_path / "model", dirs_exist_ok=True)
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | fields))
    write_checksums(folder)
    return folder


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_chunk(png, kind, data):
    return png[:33] + chunk(kind, data) + png[33:]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """One chest in the forms that radiographs are saved in, each at a size of its own."""
    folder = tmp_path_factory.mktemp("pictures")
    deep = phantom().astype(np.uint16)
    grey = Image.fromarray((deep / deep.max() * 255).astype(np.uint8))
    tinted = Image.merge("RGB", [grey, grey.point(lambda value: value // 2), grey.point(lambda value: 255 - value)])
    grey.resize((701, 850)).save(folder / "grey.png")
    grey.resize((640, 531)).save(folder / "grey.jpg")
    grey.resize((20, 30)).convert("1").save(folder / "tiny.png")
    grey.point(lambda value: value // 8).save(folder / "dark.png")
    grey.point(lambda value: 255 - value).save(folder / "negative.png")
    tinted.resize((90, 200)).save(folder / "colour.png")
    tinted.quantize(50).save(folder / "palette.png")
    Image.merge("LA", [grey, grey.point(lambda value: 255 - value // 2)]).save(folder / "translucent.png")
    (folder / "deep.png").write_bytes(png_encode(deep))
    key = int(deep[len(deep) // 2, 3])
    (folder / "transparent-grey.png").write_bytes(with_chunk(png_encode(deep), b"tRNS", struct.pack(">H", key)))
    colours = png_encode(np.dstack([deep] * 3))
    (folder / "transparent-rgb.png").write_bytes(with_chunk(colours, b"tRNS", struct.pack(">3H", key, key, key)))
    (folder / "deep-alpha.png").write_bytes(png_encode(np.dstack([deep, deep.max() - deep // 2])))
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        tinted.resize((90, 120)).rotate(20).save(folder / f"turned-{orientation}.png", exif=exif)
    grey.resize((90, 120)).rotate(20).save(folder / "turned.jpg", exif=exif)
    png, jpeg = (folder / "grey.png").read_bytes(), (folder / "grey.jpg").read_bytes()
    (folder / "short.png").write_bytes(png[:8] + chunk(b"IHDR", struct.pack(">2I", 701, 900) + png[24:29]) + png[33:])
    (folder / "padded.png").write_bytes(png + bytes(9))
    (folder / "cut.jpg").write_bytes(jpeg[: len(jpeg) * 2 // 3])
    (folder / "cut-and-ended.jpg").write_bytes(jpeg[: len(jpeg) * 2 // 3] + jpeg[-2:])
    (folder / "cut-early.jpg").write_bytes(jpeg[:100])
    (folder / "unended.jpg").write_bytes(jpeg[:-2])
    grey.save(folder / "progressive.jpg", progressive=True)
    Image.new("L", (50, 50), 7).save(folder / "blank.png")
    (folder / "cut.png").write_bytes((folder / "grey.png").read_bytes()[:300])
    (folder / "notes.txt").write_text("no image")
    (folder / "empty.png").touch()
    for number, pixels in enumerate(noise(9)[:, 0].numpy()):
        Image.fromarray(~pixels if is_negative(pixels) else pixels).save(folder / f"noise-{number}.png")
    return folder


def test_javascript_tidies_any_tokens_as_python_does(exported):
    tokens = (".", ",", ";", ":", "?", "4.5", "<", "ap", "t11-t12", "s/p", "ödem", "pa", "pain", "5%", "is")
    checkpoint = exported[0].parent / "checkpoint.safetensors"
    spelling = export.describe_export(
        tiny_model(findings=False, vocabulary=tokens), checkpoint, "fp32", 3, False
    ).spelling
    reports = [list(ids) for length in range(4) for ids in product(range(1, len(tokens) + 1), repeat=length)]
    program = f"""import {{ tidy }} from "{(EXAMPLES / "host.mjs").as_uri()}";
        for (const ids of {json.dumps(reports)}) console.log(tidy(ids, {json.dumps(spelling)}));"""
    command = [installed("node", "node"), "--input-type=module"]
    written = subprocess.run(command, input=program, capture_output=True, encoding="utf-8", check=True).stdout
    assert written.splitlines() == [readable(Vocabulary(tokens).decode(ids)) for ids in reports]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_node_passes_the_test_case_in_every_precision(precisions, precision):
    result = node(folder := precisions[precision])
    assert result.returncode == 0 and "matches test_expected.json" in result.stderr, result.stderr
    assert result.stdout.strip() == json.loads((folder / "test_expected.json").read_text())["report"]


@pytest.mark.parametrize(
    "names",
    ["dark", "colour", "tiny", "translucent", "deep deep-alpha", "grey palette", "transparent-grey transparent-rgb"],
)
def test_node_writes_the_reporters_draft(exported, pictures, names):
    files = [pictures / f"{name}.png" for name in names.split()]
    result = node(exported[0], *files, "--pref", "1,0", "--pref", "1,3", "--json", *ALLOW)
    expected = reporter_of(exported[0]).sweep(files, [(1, 0), (0.25, 0.75)])
    for line, report in zip(result.stdout.splitlines(), expected, strict=True):
        assert_same_draft(json.loads(line), report)
        assert json.loads(line)["score"] == pytest.approx(report.score, abs=1e-4)


@pytest.mark.parametrize("known", [True, False])
def test_node_reads_the_indication_and_parts_the_report(whole, pictures, indications, known):
    indication = indications[2] if known else "Dyspnoea"
    draft = json.loads(node(whole[0], pictures / "grey.png", "--indication", indication, "--json").stdout)
    expected = Reporter(whole[0], device="cpu")(pictures / "grey.png", indication=indication)
    assert_same_draft(draft, expected)
    assert draft["sections"] == expected.sections and draft["score"] == pytest.approx(expected.score, abs=1e-4)


@pytest.mark.parametrize("prefs", [[], ["--pref", "1,0", "--pref", "1,2"]])
def test_node_prints_what_infer_prints(whole, pictures, tmp_path, prefs):
    folder, image = altered(whole[0], tmp_path, synthetic=True, urgent={"Edema": 0.0}), pictures / "grey.png"
    printed = node(folder, image, *prefs).stdout
    assert printed == succeed(infer, f"{image} --model {folder} {' '.join(prefs)}").stdout
    assert all(word in printed for word in ("URGENT", "IMPRESSION", "UNDECIDED", "means nothing"))


@pytest.mark.parametrize("name", ["findings", "whole"])
def test_node_runs_an_export_without_a_phrasebook(pictures, name):
    draft = json.loads(node(EARLIER / name, pictures / "grey.png", "--json", "--allow", "foreign-image").stdout)
    expected = Reporter(EARLIER / name, device="cpu", allow="foreign-image")(pictures / "grey.png")
    assert (draft["report"], {*draft["warnings"]}) == (expected.report, {*expected.warnings}) and "stated" not in draft


@pytest.mark.parametrize(("times", "fields"), [(1.25, {}), (1.35, {}), (1.35, {"synthetic": True})])
def test_node_refuses_a_far_image_as_infer_does(whole, pictures, tmp_path, times, fields):
    image = pictures / "grey.png"
    distance = json.loads(node(whole[0], image, "--json").stdout)["unfamiliarity"]
    folder = altered(whole[0], tmp_path, unfamiliarity_limit=distance / times, **fields)
    ours, theirs = node(folder, image), call(infer, f"{image} --model {folder}")
    assert ours.returncode == theirs.exit_code == (times > 1.3 and not fields) and ours.stdout == theirs.stdout
    if ours.returncode:
        assert ours.stderr.splitlines()[-1] == theirs.stderr.splitlines()[-1]
        assert node(altered(folder, tmp_path / "wider", far=2), image).returncode == 0
    assert (
        "unfamiliar-image"
        in json.loads(node(folder, image, "--allow", "foreign-image", "--json").stdout)["warning_codes"]
    )


def test_node_refuses_an_edited_phrasebook_and_a_later_format(whole, tmp_path):
    assert "reads 4" in node(altered(whole[0], tmp_path, format=5)).stderr
    (altered(whole[0], tmp_path) / "phrasebook.txt").write_text("The lungs are clear.\n")
    assert "export it again with --phrasebook" in node(tmp_path / "model").stderr


def test_node_takes_an_indication_only_for_a_model_that_reads_one(exported, pictures):
    assert "reads no indication" in node(exported[0], pictures / "grey.png", "--indication", "Cough").stderr


@pytest.mark.parametrize(
    ("file", "pref", "message"),
    [
        ("blank.png", "1,0", "blank"),
        ("cut.png", "1,0", "PNG"),
        ("short.png", "1,0", "PNG"),
        ("grey.jpg", "1,0", "PNG"),
        ("grey.png", "1,x", "weight"),
        ("colour.png", "1,0", "give --allow colour"),
        ("tiny.png", "1,0", "give --allow few-pixels"),
        ("dark.png", "1,0", "give --allow low-contrast"),
        ("negative.png", "1,0", "give --allow polarity"),
    ],
)
def test_node_refuses_in_one_line(exported, pictures, file, pref, message):
    result = node(exported[0], pictures / file, "--pref", pref)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and not result.stdout and last.startswith("error: ") and message in last


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        """The connection breaks half way through a file beside which lies NAME.breaks."""
        content = source.read()
        target.write(content[: len(content) // 2] if Path(f"{source.name}.breaks").exists() else content)


@pytest.fixture(scope="module")
def browse(tmp_path_factory):
    """Opens an export's page in Chromium, served as `make page` serves it. `page.asked` holds its requests."""
    from playwright.sync_api import sync_playwright

    chromium, root = installed("browser", "chromium"), tmp_path_factory.mktemp("sites")
    handler = partial(Handler, directory=root)

    def open_page(folder, on_load="", **device):
        site = Path(tempfile.mkdtemp(dir=root))
        for target in (EXAMPLES / "browser", EXAMPLES / "host.mjs", folder):
            (site / target.name).symlink_to(target)
        page = browser.new_page(**device)
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        page.set_default_timeout(60_000)
        page.add_init_script(f"addEventListener('DOMContentLoaded', () => {{ {on_load} }})")
        page.goto(f"http://127.0.0.1:{server.server_port}/{site.name}/browser/")
        return page

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=chromium)
        yield open_page
        server.shutdown()


@pytest.fixture(scope="module")
def page(browse, exported):
    return browse(exported[0])


def shown(page, anyway=False):
    page.wait_for_selector("main[aria-busy=false]")
    if anyway and page.is_visible("#anyway"):
        page.click("#anyway")
        return shown(page)
    read = """rows => rows.map(({children: [name, _, chance]}) =>
        [name.firstChild.data, parseInt(chance.value) / 100, [...name.children].map(tag => tag.textContent)])"""
    rows = page.locator("#findings .row:visible").evaluate_all(read)
    tagged = {tag: [name for name, _, tags in rows if tag in tags] for tag in CALLS}
    return tagged | {
        "report": page.text_content("#report").strip(),
        "warnings": page.locator("#warnings li").all_text_contents(),
        "findings": {name: chance for name, chance, _ in rows},
        "rounding": 0.0051,
        "stated": [name for name, _, tags in rows if {"stated", "possible"} & {*tags}],
    }


def test_the_page_follows_the_preference(page, exported):
    folder, reports = exported[0], set()
    reporter = Reporter(folder, device="cpu")
    assert_same_draft(shown(page), reporter(folder / "test_input.png"))
    for weight in (0, 0.25, 1):
        page.get_by_role("slider", name="Fewer missed findings").fill(str(weight))
        assert_same_draft(shown(page), reporter(folder / "test_input.png", (1 - weight, weight)))
        assert page.inner_text("#weights") == f"bleu1={1 - weight:.2f}, f1={weight:.2f}"
        reports.add(shown(page)["report"])
    assert page.is_visible("#report mark") and len(reports) > 1
    left, right = (page.get_by_text(words).bounding_box()["x"] for words in ("Usual wording", "Fewer missed"))
    assert left < right and not page.is_visible("#indication") and "Sample" in page.inner_text("#name")
    assert "never a diagnosis" in page.inner_text("#notice")


def test_three_objectives_have_a_slider_each(browse, whole, tmp_path):
    page = browse(altered(whole[0], tmp_path, objectives=["bleu1", "recall", "own:score"]))
    shown(page)
    page.get_by_role("slider", name="own:score").fill("0.8")
    assert [one.input_value() for one in page.get_by_role("slider").all()] == ["0.1", "0.1", "0.8"]


def test_the_page_reads_two_views_in_their_order(page, exported, pictures):
    files, drafts = [pictures / "noise-0.png", pictures / "noise-1.png"], []
    page.get_by_role("slider").fill("0.5")
    for views in (files, files[::-1], files[:1]):
        page.set_input_files("#file", views)
        drafts.append(shown(page))
        assert_same_draft(drafts[-1], reporter_of(exported[0])(views))
    assert drafts[0] != drafts[1] and not drafts[0]["warnings"] and drafts[2]["warnings"] and page.is_visible("#two")


def test_the_page_reads_an_indication_and_forgets_it_with_the_image(browse, whole, pictures, indications):
    page, reporter = browse(whole[0]), reporter_of(whole[0])

    def assert_shows(image, indication):
        draft, expected = shown(page), reporter(image, indication=indication)
        assert_same_draft(draft | {"report": expected.report}, expected)
        parts = [part.strip() for part in page.locator("#report p").all_text_contents()]
        assert parts == [f"{name.upper()}: {text}" for name, text in expected.sections.items()]
        return draft

    shown(page)
    page.set_input_files("#file", pictures / "noise-0.png")
    without = assert_shows(pictures / "noise-0.png", "")
    page.fill("#indication", indications[2])
    page.press("#indication", "Enter")
    assert assert_shows(pictures / "noise-0.png", indications[2]) != without
    page.set_input_files("#file", pictures / "grey.png")
    assert_shows(pictures / "grey.png", "")
    assert not page.input_value("#indication") and not page.is_visible("#two")


def test_urgent_and_undecided_findings_have_their_lines(browse, whole, pictures):
    page, urgent = browse(whole[0]), set()
    shown(page)
    for image in pictures.glob("noise-*"):
        page.set_input_files("#file", image)
        shown(page)
        before, after = headlines(reporter_of(whole[0])(image))
        assert [page.locator(f"#{part}:visible").all_inner_texts() for part in ("urgent", "undecided")] == [
            before,
            after,
        ]
        urgent.add(bool(before))
    assert urgent == {False, True}


def test_the_page_opens_on_its_drawing_but_refuses_another_far_image_until_told(browse, whole, pictures, tmp_path):
    page = browse(altered(whole[0], tmp_path, unfamiliarity_limit=1e-9))
    assert shown(page)["report"]
    for name in ("grey.png", "deep.png"):
        page.set_input_files("#file", pictures / name)
        assert not shown(page)["report"] and "far outside" in page.inner_text("#error")
        assert "far outside" in shown(page, anyway=True)["warnings"][-1] and not page.is_visible("#error")


def drop(*files):
    """JavaScript that drops each of these files on the page, all at once."""
    named = json.dumps([[list(file.read_bytes()), file.name] for file in files])
    return f"""for (const [bytes, name] of {named}) {{
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        dispatchEvent(new DragEvent("drop", {{ dataTransfer }}));
    }}"""


READABLE = ["grey.png", "grey.jpg", "deep.png", "colour.png", "translucent.png", "unended.jpg", "progressive.jpg"]


@pytest.mark.parametrize(
    "name", [*READABLE, "padded.png", "turned.jpg", *(f"turned-{number}.png" for number in range(2, 9))]
)
def test_the_page_sees_the_pixels_of_training_and_sends_nothing(page, exported, pictures, name):
    folder, model = exported
    shown(page)
    page.asked.clear()
    page.get_by_role("slider").fill("0")
    page.evaluate(drop(pictures / name))
    assert_same_draft(shown(page, anyway=True), reporter_of(folder)(pictures / name, (1, 0)))
    rgba = page.locator("#picture").evaluate("canvas => [...canvas.getContext('2d').getImageData(0, 0, 64, 64).data]")
    assert rgba[::4] == read_image(pictures / name, model.config.preprocessing).pixels.ravel().tolist()
    assert not page.asked


@pytest.mark.parametrize(
    ("name", "message"),
    [("blank.png", "blank"), ("cut.png", "whole PNG"), ("short.png", "whole PNG"), ("notes.txt", "PNG and JPEG")]
    + [("empty.png", "is empty"), ("colour.png", "in colour")]
    + [(f"{name}.jpg", "truncated") for name in ("cut", "cut-and-ended", "cut-early")],
)
def test_after_a_bad_file_the_page_shows_no_earlier_draft(page, pictures, name, message):
    page.set_input_files("#file", pictures / "grey.png")
    assert shown(page)["findings"] and not page.is_visible("#error")
    page.set_input_files("#file", pictures / name)
    page.get_by_role("slider").first.fill("0.5")
    assert not any(shown(page)[part] for part in ("report", "warnings", "findings"))
    assert not page.is_visible("#urgent") and not page.is_visible("#undecided")
    assert message in page.inner_text("#error")


def test_a_new_file_clears_the_page_at_once_and_a_superseded_one_is_skipped(page, exported, pictures):
    page.get_by_role("slider").fill("0")
    page.set_input_files("#file", pictures / "grey.png")
    assert shown(page)["warnings"]
    page.evaluate("""() => {
        const post = Worker.prototype.postMessage;
        window.jobs = [];
        Worker.prototype.postMessage = function (job) { jobs.push(job[1][0].name ?? job[0]); post.call(this, job); };
    }""")
    dropping = drop(pictures / "dark.png", pictures / "tiny.png", pictures / "deep.png")
    parts = "['#report', '#warnings', '#findings', '#status', '#name']"
    meanwhile = page.evaluate(f"() => {{ {dropping}; return {parts}.map(x => document.querySelector(x).textContent) }}")
    assert meanwhile == ["", "", "", "Working…", "deep.png"]
    assert_same_draft(shown(page), Reporter(exported[0], device="cpu")(pictures / "deep.png", (1, 0)))
    assert page.evaluate("jobs") == ["dark.png", "deep.png", "draft"] and not page.inner_text("#status")


def test_a_changed_file_can_be_chosen_again(page, pictures):
    page.set_input_files("#file", pictures / "grey.png")
    assert shown(page)["report"] and not page.input_value("#file")  # a browser reports only a change of this value


def test_a_file_that_is_dropped_while_the_model_loads_is_drafted(browse, exported, pictures):
    while_loading = "window.before = document.querySelector('#status').textContent;"
    page = browse(exported[0], on_load=while_loading + drop(pictures / "deep.png"))
    assert_same_draft(shown(page), Reporter(exported[0], device="cpu")(pictures / "deep.png"))
    assert page.evaluate("before") == "Loading the model…" and page.inner_text("#name") == "deep.png"


def test_without_a_model_the_page_says_so_and_stops_loading(browse, tmp_path):
    page = browse(tmp_path / "model")
    shown(page)
    assert "make page MODEL=" in page.inner_text("#error") and "Loading" not in page.inner_text("body")


@pytest.mark.parametrize("name", ["model.json", "preprocess.onnx", "report.onnx"])
@pytest.mark.parametrize(("fault", "message"), [("breaks", "did not arrive whole"), ("cut", "half copied")])
def test_a_model_that_fails_to_arrive_or_is_cut_is_named(browse, whole, tmp_path, name, fault, message):
    file = altered(whole[0], tmp_path) / name
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:1000])
    else:
        Path(f"{file}.breaks").touch()
    page = browse(file.parent)
    assert not shown(page)["report"] and name in page.inner_text("#error") and message in page.inner_text("#error")


def test_a_model_that_onnxruntime_cannot_open_is_named(browse, whole, tmp_path):
    (altered(whole[0], tmp_path) / "report.onnx").write_bytes(b"no graph")
    write_checksums(tmp_path / "model")
    page = browse(tmp_path / "model")
    assert not shown(page)["report"] and "cannot open report.onnx" in page.inner_text("#error")


def is_in_sight(page, selector):
    """Whole, and under nothing else."""
    return page.locator(selector).evaluate("""part => {
        const {left, right, top, bottom} = part.getBoundingClientRect(), x = (left + right) / 2;
        const points = [[x, top + 2], [x, bottom - 2], [left + 2, (top + bottom) / 2], [right - 2, (top + bottom) / 2]];
        return points.every(point => part.contains(document.elementFromPoint(...point)));
    }""")


@pytest.mark.parametrize(("width", "height"), [(320, 568), (390, 844), (844, 390), (568, 320)])
def test_on_a_phone_maps_errors_and_the_chooser_are_in_sight(browse, whole, pictures, width, height):
    page = browse(whole[0], viewport={"width": width, "height": height}, is_mobile=True, has_touch=True)
    shown(page)
    assert page.locator("#picture").bounding_box() == page.locator("#frame").bounding_box()
    assert page.get_by_role("slider").bounding_box()["width"] > 260
    assert min(row.bounding_box()["height"] for row in page.locator(".row").all()) >= 44
    assert len(pointable := page.locator("#right [tabindex]").all()) > 2
    for part in pointable:
        part.tap()
        assert page.locator("#maps canvas").count() and is_in_sight(page, "#frame") and is_in_sight(page, "#shown")
    page.set_input_files("#file", [pictures / "transparent-grey.png"] * 60)
    shown(page)
    assert is_in_sight(page, "#error") and "60 images" in page.inner_text("#error")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.evaluate("scrollTo(0, 0)")
    with page.expect_file_chooser():
        page.tap("#choose")


def overlays(page):
    """The opacity of each patch of each map on show."""
    read = "all => all.map(one => [...one.getContext('2d').getImageData(0, 0, one.width, one.height).data])"
    return [rgba[3::4] for rgba in page.locator("#maps canvas").evaluate_all(read)]


def expected_overlays(result, name):
    side = result.reports[0].regions[name]["side"]
    return sorted((128 * regions.odds(result.maps[name], *span).ravel()).tolist() for span in regions.SPANS[side])


def test_only_a_finding_that_is_named_has_a_map_and_on_the_side_that_the_text_gives(browse, whole, pictures):
    page, sides = browse(whole[0]), set()
    shown(page)
    page.get_by_role("slider").fill("1")
    images = sorted(pictures.glob("noise-*"))[:3]
    for image, result in zip(images, reporter_of(whole[0]).batch(images, [(0, 1)]), strict=True):
        page.set_input_files("#file", image)
        for name, row in zip(shown(page)["findings"], page.locator(".row").all(), strict=True):
            row.hover()
            if name in result.reports[0].stated:
                np.testing.assert_allclose(sorted(overlays(page)), expected_overlays(result, name), atol=1)
                sides.add(result.reports[0].regions[name]["side"])
            else:
                assert not overlays(page)
        for sentence in page.locator("#report :is(span, mark)").all():
            sentence.hover()
            names = stated(sentence.text_content())
            assert page.inner_text("#shown") == "".join(f"Map of {name}" for name in names), sentence.text_content()
    assert {"left", "right"} <= sides


def test_a_bar_at_nought_has_no_map_though_its_finding_is_named(browse, whole, tmp_path):
    graph = onnx.load(altered(whole[0], tmp_path) / "report.onnx")
    for tensor in graph.graph.initializer:
        if value := {"offset": -20, "ceiling": -50}.get(tensor.name.partition("findings.")[2]):
            tensor.raw_data = np.full(tensor.dims, value, "f").tobytes()
    onnx.save(graph, tmp_path / "model/report.onnx")
    write_checksums(tmp_path / "model")
    page = browse(tmp_path / "model")
    assert len(shown(page)["possible"]) == 13 and not page.locator("#right [tabindex]").count()


def test_the_focused_sentences_map_outlasts_the_mouse(browse, whole):
    page = browse(whole[0])
    shown(page)
    page.locator("#report [tabindex]").first.focus()
    own, others = overlays(page), []
    for row in page.locator(".row").all():
        row.hover()
        others.append(overlays(page))
        assert others[-1] == own or row.get_attribute("tabindex")
    page.hover("h1")
    assert overlays(page) == own != [] and any(other != own for other in others)
    page.focus("#indication")
    assert not overlays(page)


def test_an_export_without_calls_has_maps_for_what_its_text_states(browse, pictures, tmp_path):
    reporter = Reporter(EARLIER / "findings", device="cpu")
    (result,), spelling = reporter.batch([pictures / "grey.png"]), read_description(EARLIER / "findings").spelling
    text = " no left pneumothorax. right effusion and left atelectasis. the heart is normal."
    spelling = [text * (index == result.reports[0].tokens[0]) for index in range(1, len(spelling) + 1)]
    page = browse(altered(EARLIER / "findings", tmp_path, spelling=spelling), on_load=drop(pictures / "grey.png"))
    assert shown(page)["report"] and "no outline" in page.inner_text("#about-maps")
    assert page.locator(".row[tabindex] > span").all_inner_texts() == ["Atelectasis", "Pleural Effusion"]
    page.get_by_text("Right effusion and").first.hover()
    layers = ("Atelectasis", "left"), ("Pleural Effusion", "right")
    expected = [128 * regions.odds(result.maps[name], *regions.SPANS[side][0]).ravel() for name, side in layers]
    np.testing.assert_allclose(overlays(page), expected, atol=1)
