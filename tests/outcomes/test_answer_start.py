"""Where an answer begins. In each reply, | marks the place."""

import pytest

from probekit.outcomes.answers.compare import answer_start, choice_start

QUESTION = "What is 12 times 7?"


@pytest.mark.parametrize("reference", ["84", "5"], ids=["right", "wrong"])
@pytest.mark.parametrize(
    "marked",
    [
        "|84",
        "12 times 7 is |84.",
        "12 * 7 = |84",
        "**Step 1:** 12 \u00d7 7 = |<<12*7=84>>84. So the answer is \\boxed{84}.",
        "First 10 * 7 = 70, then 184 - 100. The answer is |**84**.",
        "It costs $|1,084.00, so the answer is 1084.",
        "The answer is \\boxed{|\\frac{1}{2}}",
        "I get |-84.",
        "12 times 7 is |7.",
        "It is |83 or 84.",
        "结果是|84。答案是84",
    ],
)
def test_a_number_begins_where_its_value_is_first_said(marked, reference):
    assert answer_start(marked.replace("|", ""), [reference], QUESTION) == marked.index("|")


@pytest.mark.parametrize(
    ("marked", "reference"),
    [
        ("Let me think. The answer is |Lyon.", "Paris"),
        ("I recall that |Lyon lies there. So the answer is Lyon.", "Paris"),
        ("Whales breathe air, so |no.", "yes"),
        ("After some thought I pick option |C.", "B"),
    ],
)
def test_a_wrong_text_is_found_as_a_right_one_is(marked, reference):
    assert answer_start(marked.replace("|", ""), [reference]) == marked.index("|")


def test_markup_that_is_still_open_never_makes_the_place_late():
    reply = r"So the answer is \boxed{\text{Paris}}"
    assert len("So the answer is") <= answer_start(reply, ["Paris"]) <= reply.index("Paris")


@pytest.mark.parametrize(
    "marked",
    ["|B) Lyon", "Hm. The answer is |B.", "It lies near |Lyon, so the answer is (B).", "So |Lyon."],
)
def test_a_choice_begins_at_its_letter_or_its_text(marked):
    assert choice_start(marked.replace("|", ""), ["Paris", "Lyon"]) == marked.index("|")


def test_what_shows_no_answer_has_no_place():
    assert answer_start("I cannot say.", ["84"]) is None
    assert choice_start("I cannot say.", ["Paris", "Lyon"]) is None
    # Finding the reference alone would cut the right replies and never the wrong ones.
    assert answer_start("It must be Paris.", ["Paris"]) is None
