import math
import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.monitors import as_rulebook, parse, read_spec

_random = np.random.default_rng(0)
TRACE = {"time": np.arange(12) / 2, **{name: _random.normal(size=(20, 12)) for name in "abc"}}
RTAMT_FILE = """specification braking
// Declarations change nothing.
input float a
input float b
output float result
const float limit = 0.5;
const int delay = 2
/* Two
   parts. */
close = a < limit
result = always(close -> eventually[0:delay](b <= -limit));
"""


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("G a>0 & F b>0 | H c>0", "((always (a > 0)) and (eventually (b > 0))) or (historically (c > 0))"),
        ("!a>0 && O[0,1] b>0 || false", "(not (a > 0)) and (once[0:1] (b > 0))"),
        ("X a>0 -> Y b>0 <-> sX c>0", "((next (a > 0)) implies (prev (b > 0))) iff (s_next (c > 0))"),
        ("sY a>0 xor b>0 iff c>0", "(s_prev (a > 0)) xor ((b > 0) iff (c > 0))"),
        ("a>0 U b>0 and c>0", "((a > 0) until (b > 0)) and (c > 0)"),
        ("not a>0 W[0:1] b>0", "(not (a > 0)) unless[0:1] (b > 0)"),
        ("a>0 S G b>0", "(a > 0) since (always (b > 0))"),
        ("G -a > -1", "always ((0 - a) > (0 - 1))"),
        ("a !== 1", "a != 1"),
        ("a * 1_000 > 1_0.2_5", "a * 1000 > 10.25"),
        ("F[0.025:0.05 min] a>0", "eventually[1.5:3] a > 0"),
        ("const delay = 500 ms; F[delay:1500ms] a>0", "eventually[0.5:1.5] a > 0"),
        ("k = 3\nm = 2\ns = a > k - m\nG s", "always a > 1"),
        ("F[500ms:1s] a>0", "eventually[0.5:1] a > 0"),
        ("F[500:1500 ms] a>0", "eventually[0.5:1.5] a > 0"),
        ("F[500000us,1e9ns] a>0", "eventually[0.5:1] a > 0"),
        ("G[0:inf] a>0 # to the end", "always a > 0"),
        ("d = a - b; const n = 1\nG[0:2*n] d > 0", "always[0:2] a - b > 0"),
        (RTAMT_FILE, "always (a < 0.5 implies eventually[0:2] b <= -0.5)"),
    ],
)
def test_parser_handles_aliases_and_precedence(text, meaning):
    np.testing.assert_array_equal(parse(text).signal(TRACE), parse(meaning).signal(TRACE))


@pytest.mark.parametrize(
    "term",
    ["a - b + c", "a - b - c", "a / b * c", "a / b / c", "a + b * c", "-a * -b - -c", "+a * (b + .5) / 2e0",
     "abs(a - b) + sqrt(exp(c))", "pow(a, 2) - min(b, c) * max(a, 1)", "ln(a) + log(b, c)"],
)  # fmt: skip
def test_arithmetic_matches_python(term):
    values = {"a": 7.0, "b": 3.0, "c": 2.0}
    expected = eval(term, {"sqrt": math.sqrt, "exp": math.exp, "ln": math.log, "log": math.log}, values)
    trace = {"time": [0], **{name: [value] for name, value in values.items()}}
    assert parse(f"{term} > 0").robustness(trace) == pytest.approx(expected)


@pytest.mark.parametrize(
    "name", ["X", "F", "S", "U", "s", "input", "max", "rule", "int", "order", "info", "Gap", "ego.speed", "größe",
             "length", "initially", "log", "m", "`gap (m) #1`", "`always`"],
)  # fmt: skip
def test_parser_accepts_unusual_signal_names(name):
    trace = {"time": [0, 1], name.strip("`"): [5, 4]}
    assert parse(f"{name} - 1 > 0 and always ({name} > 2 and 9 > {name})").robustness(trace) == 2


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("always (a > )", 13, "unexpected ')'"),
        ("always (a > 0", 14, "')' is missing"),
        ("a > 0 and", 10, "ends too early"),
        ("a > 0 $ b > 0", 7, "unexpected '$'"),
        ("always a = 0", 10, "write '=='"),
        ("a = 0", 6, "write '=='"),
        ("a = true", 9, "write '=='"),
        ("0 < a < 1", 7, "unexpected '<'"),
        ("p = a > 0 b > 0", 11, "is missing before it"),
        ("always (a + 1)", 8, "is a number"),
        ("(a > 0) + 1 > 0", 1, "is a condition"),
        ("always[2:1] a > 0", 8, "0 <= a <= b"),
        ("always[-1:1] a > 0", 8, "0 <= a <= b"),
        ("always[0:b] a > 0", 10, "number or a constant"),
        ("pow(a) > 0", 1, "two arguments"),
        ("Always (a > 0)", 8, "'Always' is not an operator"),
        ("a > 0/0", 5, "no value"),
        ("a>0 -> b>0 -> c>0", 12, "Add parentheses"),
        ("p = p and a > 0", 1, "before it is defined"),
        ("p = a > 0; p = b > 0", 12, "defined twice"),
        ("const float k = a; b > k", 17, "must be a number"),
        ("rule p: a > 0; rule p: b > 0", 16, "two rules"),
        ("rule p: a > 0; b > 0", 16, "needs a name"),
        ("G a > 0; G b > 0;", 1, "each formula needs a name"),
        ("G a > 3 furlongs", 9, "one of the units m, km"),
        ("G a > 3 m + 2", 7, "units of one dimension"),
        ("G[0:3 m] a > 0", 5, "unit of time"),
        ("a > 0 /* oops", 7, "never closed"),
        ("", 1, "no formula"),
    ],
)
def test_syntax_error_reports_column(text, column, cause):
    with pytest.raises(InputError, match=f"column {column}: .*{re.escape(cause)}") as caught:
        parse(text)
    assert str(caught.value).splitlines()[-1] == " " * (column + 1) + "^"


def test_multiline_syntax_error_reports_line():
    with pytest.raises(InputError, match="line 2, column 5"):
        parse("p = a > 0\nq = ) b")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a > 0 and " * 5000 + "a > 0", "limit of length is 20,000"),
        ("(" * 5000 + "a > 0" + ")" * 5000, "limit of nesting is 100"),
        ("not " * 3000 + "a > 0", "limit of nesting is 100"),
        ("-" * 3000 + "a > 0", "limit of nesting is 100"),
        ("p0 = a > 0\n" + "".join(f"p{i + 1} = not p{i}\n" for i in range(200)), "limit of nesting is 100"),
        ("rule r {" * 2000 + "a > 0" + "}" * 2000, "limit of nesting is 100"),
    ],
    ids=["length", "parentheses", "not", "minus", "names", "rules"],
)
def test_formula_exceeding_limit_is_rejected(text, limit):
    with pytest.raises(InputError, match=limit):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        " and ".join(["a > 0"] * 1500),
        "a" + " + 0" * 1500 + " > 0",
        "p0 = a > 0\n" + "".join(f"p{i + 1} = p{i} and p{i}\n" for i in range(90)),
    ],
    ids=["conjunction", "sum", "doubling"],
)
def test_large_formula_within_limits_evaluates(text):
    spec, trace = pickle.loads(pickle.dumps(parse(text))), {"time": [0], "a": [-2]}
    assert spec.robustness(trace) == spec.explain(trace).robustness == -2


def test_fuzzed_formula_evaluates_or_raises_input_error():
    rng = random.Random(0)
    sources = [RTAMT_FILE, "rule p { q = rise(a > 1)\n q U[0:1s] b }\nrule r: G (pow(a, 2) != -c / 2 <-> X true)"]
    tokens = [re.findall(r"\w+|\s+|.", source) for source in sources]
    spare = [*tokens[0], *tokens[1], "\0", "`", "é", "1e999", "inf", "\r", "\u2028", "\ud800"]
    results = 0
    for _ in range(1500):
        words = list(rng.choice(tokens))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(words))
            words[index : index + rng.randint(0, 2)] = rng.sample(spare, rng.randint(0, 2))
        try:
            results += len(as_rulebook(read_spec("".join(words))).check(TRACE).failed) == 20
        except InputError as error:
            assert re.match("The spec is wrong at|Unknown signal|.* has no temporal operator", str(error))
    assert 50 < results < 1000


def test_read_spec_accepts_text_or_path(tmp_path):
    path = tmp_path / "braking.stl"
    path.write_text(RTAMT_FILE, encoding="utf-8-sig", newline="\r\n")
    assert read_spec(str(path)) == read_spec(path) == RTAMT_FILE
    for inline in ("always a / b > 0", "ego.stopped", "a > 0 and " * 99 + "a > 0"):
        assert read_spec(inline) == inline
    with pytest.raises(InputError, match="no spec file"):
        read_spec(str(tmp_path / "missing.stl"))
    path.write_text(RTAMT_FILE, encoding="utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        read_spec(path)


def test_invariant_avoids_slow_imports():
    code = """import sys
from falsifier.monitors import parse
assert parse("always x > 0").explain({"time": [0], "x": [1]}).outcome == "passed"
assert not {"numba", "pandas", "matplotlib"} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
