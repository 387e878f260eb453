import shutil
import sys

import pytest

from rrg.metrics.meteor import meteor


@pytest.fixture
def java(tmp_path, monkeypatch):
    """Makes a Python script the only `java` on the path."""

    def install(body):
        script = tmp_path / "java"
        script.write_text(f"#!{sys.executable}\nimport sys\n{body}\n")
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed")
def test_the_published_run_is_reproduced_in_any_locale(shared_data, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    files = (shared_data / "scores" / f"hi_ia_{name}.csv" for name in ("predictions", "references"))
    assert meteor(*(file.read_text().splitlines() for file in files)) == pytest.approx(0.171084, abs=1e-6)


def test_each_report_is_one_line(java):
    java(
        "for line in sys.stdin:\n"
        "    count = line.count('|||')\n"
        "    print(*([count] if line.startswith('SCORE') else [line.count('2')] * (count + 1)), sep='\\n', flush=True)"
    )
    assert meteor(["no\nedema\r.", ""], ["clear \ud800", "edema ||| ."]) == 2  # the lines that held two reports


def test_without_java_there_is_a_notice(java, caplog):
    assert meteor(["a"], ["a"]) is None
    assert "install Java" in caplog.text


@pytest.mark.parametrize(
    ("body", "notice"),
    [
        ("sys.exit('Out of heap\\n  at Meteor.main')", "Out of heap"),
        ("", "no score"),
        ("for line in sys.stdin: print('x', flush=True)", "no score"),
    ],
)
def test_a_failure_is_a_notice(java, caplog, body, notice):
    java(body)
    assert meteor(["a"], ["a"]) is None
    assert notice in caplog.messages[0]
    assert "\n" not in caplog.messages[0]
