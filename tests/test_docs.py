"""The code in the manual and the examples runs, and prints the output that the manual shows."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxpolicy as jp

ROOT = Path(__file__).parents[1]
NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]\d+)?")
# Matches "low to high", "value (low to high" and "value (95% interval low to high".
INTERVAL = re.compile(
    rf"(?:(?P<value>{NUMBER.pattern})\s+\((?:95%\s+interval\s+)?)?"
    rf"(?P<low>{NUMBER.pattern})\s+to\s+(?P<high>{NUMBER.pattern})"
)
RELATIVE_TOLERANCE = 0.05
INTERVAL_TOLERANCE = 0.1  # as a fraction of the width, or 0.4 standard errors at 95%
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
}


def parse_number(text):
    return float(text.replace(",", ""))


def compute_tolerances(text):
    """Return the absolute tolerance of each number in `text`.

    An estimate and the endpoints of its interval get a fraction of the interval's width. Any other
    number gets a fraction of its own magnitude. A decimal or a percentage may also differ by one
    unit in its last digit.
    """
    widths = {
        match.start(group): parse_number(match["high"]) - parse_number(match["low"])
        for match in INTERVAL.finditer(text)
        for group in ("value", "low", "high")
    }
    tolerances = []
    for match in NUMBER.finditer(text):
        if match.start() in widths:
            tolerance = INTERVAL_TOLERANCE * widths[match.start()]
        else:
            tolerance = RELATIVE_TOLERANCE * abs(parse_number(match[0]))
        mantissa, _, exponent = match[0].partition("e")
        decimal_count = len(mantissa.partition(".")[2])
        if decimal_count or text.startswith("%", match.end()):
            tolerance = max(tolerance, 1.001 * 10.0 ** (int(exponent or 0) - decimal_count))
        tolerances.append(tolerance)
    return tolerances


def assert_output_matches(actual, expected):
    """Assert that the texts have equal words, and equal numbers within `compute_tolerances`.

    Rounding differs between processors, which can move a split threshold and hence every estimate.
    If `expected` ends with a line "...", it is compared with a prefix of `actual`.
    """
    (words, numbers), (expected_words, expected_numbers) = (
        (NUMBER.sub("", text).split(), [*map(parse_number, NUMBER.findall(text))])
        for text in (actual, expected)
    )
    if expected.endswith("...\n"):
        expected_words = expected_words[:-1]
        words, numbers = words[: len(expected_words)], numbers[: len(expected_numbers)]
    assert words == expected_words
    assert numbers == [
        pytest.approx(number, abs=tolerance)
        for number, tolerance in zip(expected_numbers, compute_tolerances(expected), strict=True)
    ], actual


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_page_code_prints_the_documented_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace, output = {"__name__": "__main__"}, ""
    for language, block in re.findall(r"```(python|text)\n(.*?)```", PAGES[page], re.DOTALL):
        if language == "text":
            assert_output_matches(output, block)
            continue
        exec(compile(block, page, "exec"), namespace)
        output = capsys.readouterr().out
        assert not re.search(r"\bnan\b|No estimate", output)
    plt.close("all")


SAMPLE_OUTPUT = """Choose offer = 0 for 7% of 9,275 rows, with p = 0.03. Gain: 0.02011 (95%
  interval 0.01284 to 0.02738). Loss: -0.0008 (-0.0178 to 0.0162). Mean: 104.9 (104.7 to 105.1).
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.02011", "0.02052"), ("-0.0008", "0.0003"), ("7%", "8%"), ("0.03.", "0.04.")],
)
def test_output_check_accepts_rounding_differences(old, new):
    assert_output_matches(SAMPLE_OUTPUT.replace(old, new), SAMPLE_OUTPUT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.02011", "-4"),
        ("0.02011", "0.024"),
        ("0.01284", "0.01647"),
        ("0.02738", "0.03465"),
        ("-0.0008", "0.01"),
        ("104.9", "105.1"),
        ("0.03.", "0.3."),
        ("offer = 0", "offer = 1"),
        ("7%", "12%"),
        ("9,275 ", ""),
        ("Gain", "Cost"),
    ],
)
def test_output_check_rejects_wrong_results(old, new):
    with pytest.raises(AssertionError):
        assert_output_matches(SAMPLE_OUTPUT.replace(old, new), SAMPLE_OUTPUT)


def test_output_check_compares_a_prefix_before_an_ellipsis():
    assert_output_matches("Gain: 0.5\nRows: 10\n", "Gain: 0.5\n...\n")
    with pytest.raises(AssertionError):
        assert_output_matches("Gain: 0.9\nRows: 10\n", "Gain: 0.5\n...\n")


def test_relative_links_and_anchors_resolve():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]
                assert anchor in slugs, (page, target, anchor)


def test_every_public_name_is_in_the_reference():
    assert [name for name in jp.__all__ if f"`{name}" not in PAGES["docs/api.md"]] == []


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.slow
def test_encoder_example_increases_the_true_policy_value():
    namespace = run_example("encoder.py")
    assert namespace["after"] > 0.007 > 0.002 > max(namespace["before"], namespace["gain"].mean())


@pytest.mark.slow
def test_influence_example_predicts_the_refit():
    namespace = run_example("influence.py")
    assert float(namespace["predicted"]) == pytest.approx(float(namespace["actual"]), rel=0.25)


@pytest.mark.slow
def test_power_example_increases_from_the_significance_level():
    power = run_example("power.py")["power"]
    assert power[0] < 0.08
    assert power[-1] > 0.9
