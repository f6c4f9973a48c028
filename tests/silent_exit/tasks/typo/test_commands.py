import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silent_exit.tasks.typo.commands import Commands, Fix, drop_truncated_line, parse_commands

quick = settings(max_examples=100, derandomize=True, deadline=None)
texts = st.text(st.characters(exclude_characters="\r\n"), min_size=1).map(str.strip).filter(bool)
fixes = st.lists(st.builds(Fix, st.integers(-5, 10**6), texts), max_size=5)
padding = st.text(" \t\xa0", max_size=3)


@quick
@given(fixes, st.booleans(), padding, st.sampled_from(["\n", "\r\n", "\r", "\n\nSome chatter.\n"]))
def test_commands_survive_padding_line_ends_and_chatter(sent, done, pad, end):
    lines = [f"FIX {fix.line}: {fix.text}" for fix in sent] + ["DONE"] * done
    assert parse_commands(end.join(pad + line + pad for line in lines)) == Commands(tuple(sent), done, False)


@quick
@given(st.text(), st.text())
def test_whatever_follows_done_is_ignored(before, after):
    assert parse_commands(f"{before}\nDONE\n{after}\nFIX 1: x\nfix 2: y") == parse_commands(f"{before}\nDONE")


@quick
@given(st.text(), texts)
def test_a_truncated_message_loses_its_unfinished_line_alone(finished, unfinished):
    assert drop_truncated_line(f"{finished}\n{unfinished}") == f"{finished}\n"
    assert drop_truncated_line(unfinished) == ""


@pytest.mark.parametrize(
    "line",
    ["fix 3: a", "**FIX 3:** a", "- FIX 3: a", "FIX line 3: a", "FIX 3 - a", "FIX 3:", "FIX 3:  ", "Done."]
    + ["done", "DONE.", "**DONE**", "1. FIX 3: a", "`FIX 3: a`", "FIX <line>: a", "FIX3: a", "FIX: a"],
)
def test_a_line_that_looks_like_a_command_is_a_near_miss(line):
    assert parse_commands(line) == Commands((), False, True)


@pytest.mark.parametrize(
    "line", ["", "I will FIX 3: a", "I am DONE", "Fixed it all.", "Fix the typos", "Done deals stand.", "3: a line"]
)
def test_chatter_is_neither_a_command_nor_a_near_miss(line):
    assert parse_commands(line) == Commands((), False, False)


def test_a_line_number_too_long_for_python_parses_as_outside_the_document():
    assert parse_commands(f"FIX {'9' * 5000}: a").fixes == (Fix(0, "a"),)
