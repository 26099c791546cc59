"""The table of findings against the source, the tests and the page that is made from it."""

import re
from pathlib import Path

import pytest

from qconvert import rules
from qconvert.servers.vllm.known_faults import FAULTS
from scripts import findings_page

ROOT = Path(__file__).parent.parent


def texts(pattern):
    return {x.relative_to(ROOT).as_posix(): x.read_text("utf-8") for x in ROOT.glob(pattern)}


def test_the_page_is_current():
    assert findings_page.PAGE.read_text("utf-8") == findings_page.page(), (
        "run scripts/findings_page.py"
    )


def test_each_code_has_one_rule_and_each_rule_a_check_and_a_test():
    source, tests = ("\n".join(texts(f"{x}/**/*.py").values()) for x in ("qconvert", "tests"))
    source += "\n".join(texts("qconvert/error_texts/*.toml").values())
    codes = [code for section in rules.sections() for code in rules.rules_in(section)]
    assert len(codes) == len(set(codes))
    assert set(re.findall(r'finding\(\s*"([\w-]+)"', source)) <= set(codes)
    assert [code for code in codes if f'"{code}"' not in source or code not in tests] == []


def test_no_check_goes_round_the_table():
    makers = [x for x, text in texts("qconvert/**/*.py").items() if re.search(r"\bFinding\(", text)]
    assert sorted(makers) == ["qconvert/findings.py", "qconvert/rules.py"]


def test_a_known_fault_may_be_confirmed_or_not():
    for fault in FAULTS:
        gravest = "warning" if fault.evidence.doubt else fault.severity
        assert {gravest, "warning"} <= set(rules.table()[fault.code].severity), fault.code


def test_a_finding_takes_what_is_not_given_from_its_rule():
    plain = rules.finding("server-differs", "here", "it differs")
    assert (plain.severity, plain.subject) == ("error", "server") and "--dtype" in plain.fix
    given = rules.finding("file-stray", "a", "b", "move it", severity="note", subject="machine")
    assert (given.severity, given.subject, given.fix) == ("note", "machine", "move it")
    with pytest.raises(ValueError, match="does not allow"):
        rules.finding("server-differs", "here", "it differs", severity="note")
