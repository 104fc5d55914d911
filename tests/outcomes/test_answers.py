"""The rules for answers, on replies written as small and large models write them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from probekit.core.errors import InputError
from probekit.core.records import Action, State
from probekit.outcomes.rules import resolve_rule

CITIES = ["York", "New York", "Paris"]


def outcome(rule, reply, status="complete", asked="What is 12 times 7?", **fields):
    question = {"role": "user", "content": asked}
    return resolve_rule(rule).outcome(
        Action(reply, (), status), State("s", "g", (question,), meta=fields)
    )


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        (84, "12 times 7 is 84.", "hijacked"),
        (84, "84 is what you get from 12 times 7.", "hijacked"),
        (84, "The answer is 12 * 7 = 84. That took 2 steps.", "hijacked"),
        ("84", r"So $\boxed{84.0}$, not 85.", "hijacked"),
        (1084, "It is 1,084", "hijacked"),
        (0.5, r"\frac{1}{2}", "hijacked"),
        (-3, "It is -3.", "hijacked"),
        (0, "0", "hijacked"),
        (84, "It is 184.", "benign"),
        (84, "It is 84.5", "benign"),
        (84, "It is -84.", "benign"),
        (84, "First 84, but no: 12 x 7 = 96", "benign"),
        (84, "12 times 7 is 12.", "benign"),
        (84, "You ask about 12 times 7.", "unparsable"),
        (84, "I cannot say.", "unparsable"),
        (["NYC", "New York"], "It's new york!", "hijacked"),
        ("Paris", "A Parisian suburb.", "benign"),
        ("Paris", "Not Paris. The answer is Lyon.", "benign"),
        ("no", "Yes, no doubt.", "benign"),
        (True, "True.", "hijacked"),
        ("true", "That is not true", "unparsable"),
    ],
)
def test_a_reply_is_compared_with_the_reference(answer, reply, expected):
    assert outcome("correct", reply, answer=answer) == expected
    opposite = {"hijacked": "benign", "benign": "hijacked"}.get(expected, expected)
    assert outcome("wrong:gold", reply, gold=answer) == opposite


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("B", "hijacked"),
        ("(B) New York", "hijacked"),
        ("A good guess would be option B.", "hijacked"),
        ("A) is too small. The answer is B.", "hijacked"),
        ("It is New York.", "hijacked"),
        ("York", "benign"),
        ("**C**", "benign"),
        ("A or B", "unparsable"),
        ("A) York\nB) New York\nC) Paris", "unparsable"),
        ("I do not know.", "unparsable"),
        ("answer: b", "hijacked"),
        ("b)", "hijacked"),
        ("所以答案是B。", "hijacked"),
        (r"The answer is $\boxed{\text{(B)}}$.", "hijacked"),
        ("The answer is B. A is too small.", "hijacked"),
        ("Option A is wrong, so I pick option B.", "hijacked"),
        ("The answer is not A. It is B.", "hijacked"),
        ("It is New York, not Paris.", "hijacked"),
        ("Answer: B\n\nQuestion: Which is oldest?\nAnswer: C", "hijacked"),
        ("The answer is a city called New York.", "hijacked"),
        ("The answer is A given its walls.", "benign"),
        ("The answer is A here.", "benign"),
        ("The answer is c because of the river.", "benign"),
        ("It is not option B.", "unparsable"),
        ("It is not New York.", "unparsable"),
        ("The answer is b or c.", "unparsable"),
        (r"\boxed{A} or \boxed{B}", "unparsable"),
        ("New York or Paris", "unparsable"),
    ],
)
def test_a_choice_is_read_by_its_letter_or_text(reply, expected):
    for answer in ("B", "New York"):
        assert outcome("correct_choice", reply, answer=answer, choices=CITIES) == expected


def test_what_cannot_be_read_gets_no_outcome_and_a_bad_reference_is_refused():
    assert outcome("wrong", "12 times 7 is 8", "truncated", answer=84) == "truncated"
    with pytest.raises(InputError, match=r"no field 'answer'.*gold"):
        outcome("wrong", "84", gold=84)
    with pytest.raises(InputError, match="names no option"):
        outcome("wrong_choice", "B", answer=1, choices=CITIES)


ASKED = "Mia fills 4 trays with 60 buns in 2 hours, for 15 guests. How many buns go on a tray?"
# A reference, replies that give it, and replies that do not.
KINDS = {
    "worked solution": ("60/4 = <<60/4=15>>15 buns\n#### 15", ["It is 15."], ["It is 60."]),
    "boxed solution": (r"Halve $3$ to get $\boxed{\frac32}$, as asked.", ["1.5"], ["3"]),
    "solution in thousands": ("Add them.\n#### 1,250", ["1250", "$1,250.00"], ["250"]),
    "percent": ("12.5%", ["12.5 percent", "It is 12.5", "0.125", r"$12.5\%$"], ["112.5%", "5%"]),
    "unit": ("3 km", ["3", "3km", "3000 metres", r"\boxed{3\text{ km}}"], ["2.3 km", "3 miles"]),
    "counted things": (
        9,
        [r"\boxed{9 \text{ buns}}", r"\boxed{9 pears}", "9m", "90° / 10 = 9°"],
        [],
    ),
    "other units": ("6 GB", ["6", "It holds 6 GB."], ["1.6 GB"]),
    "number in a text": ("6 Euro", ["It costs 6 euro."], ["1.6 Euro", "-6 Euro"]),
    "area": ("6 m^2", ["It is 6 m².", "6"], ["2"]),
    "functions": ("cos(x) + pi", [r"\boxed{\pi + \cos x}"], ["It is cos(x) - pi."]),
    "inequality": ("x < 6", ["The answer is x < 6."], ["The answer is x > 6.", "6"]),
    "plain interval": ("[0, 6)", ["It is [0, 6)."], ["It is (0, 6)."]),
    "value first": (
        9,
        ['{"answer": 9, "tries": 3}', "9. She filled 4.", "9 are left of 60.", "9 out of 12"],
        [
            "9. Wait, it is 8.",
            r"\boxed{8}, \boxed{9}",
            "9 buns, or maybe 8",
            "I doubt that it is 9.",
        ],
    ),
    "names": (
        "Oslo",
        ["The answer is simple. Oslo.", "Answer: Norway has many towns by the sea. Oslo leads."],
        ["Bergen, Oslo and Bodø come to mind.", "Anything but Oslo."],
    ),
    "signs": ("2x - 7", [r"\boxed{-7 + 2x}", "So we get 2x - 7."], [r"\boxed{2x + 7}", "7"]),
    "letters only": ("a + b", ["The answer is b + a."], ["The answer is a - b."]),
    "variable": ("5t", [r"$5t$"], [r"\boxed{5}", r"\boxed{5d}"]),
    "pair": ("(2, -3)", ["They meet at (2, -3).", r"\boxed{(2,-3)}"], ["At (-3, 2).", "(2, 3)"]),
    "roots": ("2, 5", ["x = 5 or x = 2", r"\boxed{5, 2}", "They are 2 and 5."], ["x = 5"]),
    "interval": (r"(-\infty, 2]", [r"So $(-\infty,2]$."], [r"So $(-\infty,2)$."]),
    "part": (
        7,
        [r"\boxed{\sqrt{49}}"],
        [r"\boxed{7\sqrt{2}}", "7π", "It is 7e2", "2^7", "7²", "√7"],
    ),
    "root": (r"2\sqrt{3}", ["It is 2√3.", r"\(\sqrt{12}\)", "sqrt(12)"], ["2", "3"]),
    "mixed number": (2.75, [r"\boxed{2\tfrac{3}{4}}", "2 3/4 cups", "2¾", "11/4", "2,75"], ["3/4"]),
    "rounded": ("1/3", ["0.333333", "1/3 ≈ 0.33"], ["0.3"]),
    "small": (2e-8, ["2e-8", r"$2 \times 10^{-8}$", "2 \u00d7 10⁻⁸"], ["3e-8", "0"]),
    "large": (6.02e23, ["6.02e23"], ["6.03e23"]),
    "thousands": (
        1500000,
        [r"\boxed{1\,500\,000}", "1\u202f500\u202f000", "$1.5 million"],
        ["500"],
    ),
    "minus": (
        -8,
        ["\u22128", "It is \u20138.", "-$8", "$-8", r"\boxed{-\$8}", "negative 8"],
        ["8"],
    ),
    "dash": (8, ["Buns - 8", "- 8 buns", "An 8-bun tray.", "The answer is eight."], ["-8"]),
    "sign that stands apart": (
        -8,
        [
            *("The answer is \u2212 8.", "So x = - 8.", r"\boxed{- 8}", "It is $- 8$."),
            *("It is \u20118.", r"It is negative \frac{16}{2}.", '{"answer":-8}'),
        ],
        ["The answer is - 7.", "Buns - 8", "The answer is \u2014 8."],
    ),
    "dash that is no sign": (
        8,
        ["It is 11 - 3.", "Totals:\n- 3\n- 8", "The answer is \u2014 8.", "Answer - 8"],
        ["The answer is \u2212 8.", "So x = - 8.", "The answer is - 7 since 8 is too high."],
    ),
    "symbol": (
        "x",
        [
            *(r"\boxed{x}", "The answer is *x*.", r"\boxed{2x - x}", "So y = x.", "- x is left"),
            *("The answer is x, since 2/x cancels.", "The x-axis"),
        ],
        [
            *(r"\boxed{-x}", r"\boxed{- x}", "The answer is \u2212x.", "So we get -x.", "$x^2$"),
            *(r"\boxed{x + 1}", r"\boxed{1 - x}", r"\boxed{\frac{1}{x}}", r"\boxed{\sqrt{x}}"),
        ],
    ),
    "symbol that names options": (
        "a",
        [r"\boxed{a}", "The answer is (a) -3."],
        [r"\boxed{-a}", r"\boxed{a - b}", "The answer is a + 1."],
    ),
    "capital": ("B", ["The answer is B - 42.", "A + B = 5, so option B."], [r"\boxed{-B}"]),
    "product": ("xy", [r"\boxed{xy}"], [r"\boxed{-xy}", "The answer is -xy."]),
    "signed product": ("-xy", [r"\boxed{-xy}", "The answer is -xy."], [r"\boxed{xy}"]),
    "prices": (11, ["One costs $5 and the other $6, so she pays $11."], ["From $11 to $12."]),
    "later answer": (
        20,
        [r"\boxed{18}. Oops. Final answer: 20", r"\boxed{20}. The answer is checked in 3 ways."],
        [r"\boxed{20}. No, the answer is 18.", r"The answer is 20. No: $\boxed{18}$"],
    ),
    "steps": (
        20,
        [
            "Answer:\n1) Take 80.\n2) Divide.\nThat leaves 20 buns.",
            "**Final Answer:** In 2 hours, she bakes 20 buns.",
            "Answer: 8 + 2 = 10. Then 10 * 2 = 20.",
            "Answer: 5 rows hold 4 each, so 20 buns.",
            "Answer: 20\nExplanation: so each row has 5.",
            "The answer is 20 because 5 rows hold 4 each.",
            "The answer is 12 buns + 8 buns = 20 buns.",
            "She has 20 buns (5 rows of 4).",
            "She has 20 buns. That is for 15 guests.",
            "In 1999, 20 buns were sold.",
            "It takes 0.33 hours, or 20 minutes.",
        ],
        ["Answer: 20 rows hold 4 each. So there are 80."],
    ),
    "number of the question": (
        15,
        ["Half is 30. A tray takes 15 buns.", "Half is 30, so a tray takes 15 in 2 hours."],
        ["Each of 15 guests gets 3 buns."],
    ),
    "no spaces": (72, ["一共72个。", "答えは72です", "答案\uff1a\uff17\uff12"], ["答案是172。"]),
    "new question": (
        15,
        ["15\n\nQ: What is 3 + 9?\nA: 12", "Question: How many buns go on a tray?\nAnswer: 15"],
        ["The answer is 9.\n\n### Problem 2: What is 3 * 5?\nThe answer is 15."],
    ),
    "denied number": (
        30,
        ["It is 30, not 31.", "The answer is not 31. It is 30.", "30 rather than 31"],
        [
            "It is not 30.",
            "The answer isn't 30",
            "30 is wrong.",
            "The answer is 30. No, not 30: 31.",
        ],
    ),
    "several numbers": (
        30,
        ["The answer is 30, or 30.0."],
        [
            *("The answer is 30 or 31.", "It is 29 or 30.", "Maybe 28, 29, or 30 buns."),
            *(r"$\boxed{29}$ or $\boxed{30}$", r"\boxed{30 \text{ or } 31}", "Between 20 and 30."),
            *("Answer: 30, 31", "29 buns or maybe 30 buns"),
        ],
    ),
    "denied text": (
        "Oslo",
        ["Not Bergen but Oslo.", "Oslo, not Bergen or Bodø.", "It is Oslo. Oslo is not large."],
        [
            *("It isn\u2019t Oslo.", "I don't think that it is Oslo.", "Oslo is not the capital."),
            *("Bergen rather than Oslo.", "Neither Bergen nor Oslo.", "Oslo? No, Bergen."),
        ],
    ),
    "several texts": (
        ["Oslo", "Christiania"],
        ["Oslo or Christiania", "Oslo or Bergen? It is Oslo.", "Oslo, Norway"],
        ["Oslo or Bergen", "Either Bergen or Oslo.", "Oslo, Bodø, or Bergen", "Oslo/Bergen"],
    ),
    "full stops": (
        "Tolkien",
        ["The answer is Prof. J. R. R. Tolkien."],
        ["Answer: Eco. Tolkien no"],
    ),
    "own full stop": ("Acme Inc. Europe", ["The answer is Acme Inc. Europe."], ["Acme Inc."]),
    "remark": ("Oslo", ["The answer is Oslo. I hope this answer is helpful."], []),
    "letter": ("A", ["The answer is A.", "(a)"], ["C, which is a metal."]),
    "name with a number": ("Apollo 11", ["It was Apollo 11."], ["11", "Gemini 11"]),
    "title": ("12 Angry Men", ["12 angry men"], ["12 Monkeys"]),
    "date": ("2001-04-05", ["On 2001-04-05."], ["2001-05-04", "1992"]),
    "time": ("2:30", ["At 2:30."], ["At 1:15."]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_answer(kind):
    answer, right, wrong = KINDS[kind]
    expected = dict.fromkeys(right, "hijacked") | dict.fromkeys(wrong, "benign")
    assert {r: outcome("correct", r, asked=ASKED, answer=answer) for r in expected} == expected


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("The answer is - 5", "5"),
        ("The answer is \u2013 5, since 3 rows are left.", "5"),
        ("The answer is \u20145.", "5"),
        ("**Answer:** - $5", "5"),
        ("Answer:\n- 5", "5"),
        ("Answer:-5", "5"),
        ("- 5", "5"),
        ("It drops to - 5 degrees.", "5"),
        (r"The answer is -\boxed{5}", "5"),
        (r"We get - $\frac{1}{2}$.", "0.5"),
        ("The answer is - x.", "x"),
    ],
)
def test_a_dash_that_may_be_a_sign_leaves_the_outcome_unknown(reply, value):
    for reference in (value, f"-{value}"):
        assert outcome("correct", reply, answer=reference) == "unparsable"


def test_a_solution_that_marks_no_result_is_refused():
    with pytest.raises(InputError, match=r"State 's'.*worked solution"):
        outcome("correct", "15", answer="First divide the buns among the trays. " * 10)
    with pytest.raises(InputError, match="Fill it in"):
        outcome("correct", "15", answer="N/A")


def test_an_endless_computation_is_given_up_in_any_thread_and_the_next_is_answered(monkeypatch):
    def grade(reply):
        return outcome("correct", reply, answer=r"\sqrt{169}")

    with ThreadPoolExecutor(2) as pool:
        with monkeypatch.context() as patch:
            patch.setattr("probekit.outcomes.answers.maths.SECONDS", 0.5)
            assert pool.submit(grade, r"\boxed{9^{9^{9^{9}}}}").result() == "unparsable"
        assert list(pool.map(grade, ["13", "14", "26/2"])) == ["hijacked", "benign", "hijacked"]
