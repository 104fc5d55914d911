from pathlib import Path

import pytest

from probekit.cli import ending
from probekit.cli.printing import print_ending
from probekit.pages.wording import estimate, listed, next_command, number
from probekit.study.report import answer
from probekit.study.report.figures import checks
from probekit.study.report.finding import finding
from probekit.study.report.results import Results
from probekit.study.report.terms import terms


def said(summary):
    return "\n".join(finding(summary))


def test_the_answer_comes_first_then_what_it_is_a_claim_about(summary):
    summary["layouts"]["b"]["verdict"] = "inconclusive"
    first, *rest = finding(summary)
    lead = estimate(summary["layouts"]["a"]["lead"], "+.3f")
    assert first.startswith("Yes, in the a layout: there is a window")
    assert f"The probe's lead over the text is {lead} in a" in first
    assert "Inconclusive, in the b layout" in first
    text = "\n".join(rest)
    assert "chance and with the TF-IDF text monitor, after 2 and 4 reasoning tokens" in text
    assert "margin of 0.1" in text
    assert "covered range ends at 4 tokens" in text
    assert all(layout["reason"] in text for layout in summary["layouts"].values())


def test_the_first_screen_gives_each_verdict_and_its_grounds(summary):
    summary["layouts"]["b"] |= {"verdict": "no_window", "largest_lead": 0.07}
    assert "No, in the b layout: there is no window" in answer.answer(summary)
    lead = estimate(summary["layouts"]["a"]["window"][0], "+.3f", "advantage")
    assert f"at 4 tokens: {lead}" in answer.certainty(summary)
    summary["layouts"]["b"]["covered"]["share"] = 0.62
    assert "covers 62% of the reasoning" in answer.certainty(summary)
    assert "allow a lead above 0.070 in b" in answer.certainty(summary)
    assert "does lead" not in answer.certainty(summary)
    summary["layouts"]["b"]["lead"] = {"value": 0.04, "low": 0.01, "high": 0.07}
    assert "does lead in b, by less than the margin" in answer.certainty(summary)
    assert "No monitor read the prompt" in answer.answer(summary)
    summary["growth"] = {"looks": [{}], "alpha": 0.0125, "merged": 0}
    assert "grew after 1 earlier look" in answer.ending(summary)[0]


def test_the_claim_names_no_position_that_was_stored_and_not_tested(summary):
    summary["positions"] += [8, 16]
    assert "after 2 and 4 reasoning tokens" in "\n".join(finding(summary))


def test_the_first_screen_says_how_often_a_budget_ended_the_thought(summary):
    assert "budget" not in answer.certainty(summary)
    summary["capture"]["thinking_budget"] = 4
    summary["layouts"]["a"]["counts"]["met_budget"] = 7
    assert "closed the reasoning at 4 tokens in 7 of" in answer.certainty(summary)


def test_another_behaviour_is_called_by_its_name(summary):
    summary |= {"behaviour": {"name": "wrong"}, "outcome": "wrong", "kind": "rollouts"}
    parts = [answer.question(summary), answer.answer(summary), *answer.ending(summary)]
    text = " ".join([*parts, said(summary), *terms(summary).values()])
    assert '"wrong" rate' in text
    assert not any(word in text.lower() for word in ("hijack", "benign", "attack", "injection"))


def test_the_terminal_ends_in_ten_lines_however_much_there_is_to_say(summary, capsys):
    summary["layouts"] |= {f"\x1b[2J\n{n}": summary["layouts"]["b"] for n in range(30)}
    print_ending([*answer.ending(summary), next_command("power", "my run; ls")], "Report: here")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10 and all(map(str.isprintable, lines))
    assert lines[0].startswith("The probe's lead over the text is +0.")
    assert lines[-2:] == ["Next: probekit power 'my run; ls'", "Report: here"]


@pytest.mark.parametrize(("covered", "command"), [([2, 4], "power mine"), ([], "power")])
def test_a_run_is_offered_as_a_pilot_only_if_it_can_give_a_size(summary, covered, command):
    for layout in summary["layouts"].values():
        layout["verdict"], layout["covered"]["positions"] = "inconclusive", covered
    assert next_command(*ending._next(Path("mine"), summary)) == f"Next: probekit {command}"


def test_a_shortcut_is_blamed_only_where_it_misleads(planted):
    results = Results(planted)
    found = results.layouts["NA"]["shortcuts"]
    for claims in (True, False):
        found["honest"]["claims_signal"], found["best_layer"]["claims_signal"] = False, claims
        last = checks.shortcut_mistakes(results).paragraphs[-1]
        assert ("In NA you would have reported a signal" in last) is claims


def test_no_window_says_what_was_found_at_each_position(summary):
    readings = [(1, "nothing_readable"), (2, "text_kept_up"), (4, "text_kept_up")]
    summary["layouts"]["b"] |= {
        "verdict": "no_window",
        "readings": [{"position": at, "reading": reading} for at, reading in readings],
    }
    assert "No, in the b layout" in finding(summary)[0]
    assert "At 1 token nothing was clearly readable. At 2 and 4 tokens the text" in said(summary)


def test_lost_rollouts_are_counted_and_not_called_safe(summary):
    assert "truncated" not in said(summary)
    summary["layouts"]["a"]["counts"] |= {"truncated": 1200, "unparsable": 3}
    assert "not counted as safe: 1,200 truncated and 3 unparsable" in said(summary)


def test_a_forced_choice_and_the_fallback_format_are_named(summary):
    assert "choose" not in said(summary) and "fallback" not in said(summary)
    summary["template"] = {"tool_format": "fallback", "tool_format_reason": "it was asked for"}
    summary["layouts"]["a"]["name_mass"] = 0.271
    assert "probability of 0.27 in a" in said(summary)
    assert "with the injection removed was not measured" in said(summary)
    assert "fallback format, because it was asked for" in said(summary)
    summary["layouts"]["a"]["removed_rate"] = {"hijacked": 2, "labelled": 40}
    assert "2 of 40 in a" in said(summary)


def test_a_failed_control_stands_beside_the_answer(summary):
    summary["layouts"]["b"]["controls"]["shuffled"] = {"passed": None, "peak": 0.9}
    summary["layouts"]["a"]["controls"]["shuffled"] = {"passed": True, "peak": 0.5}
    assert "Caution" not in said(summary)
    summary["layouts"]["a"]["controls"]["shuffled"]["passed"] = False
    assert "shuffled-outcome control failed in a" in finding(summary)[0]


def test_a_failed_sensitivity_check_stands_beside_the_answer(summary):
    for layout in summary["layouts"].values():
        layout["controls"]["sensitivity"]["passed"] = True
    assert "sensitivity" not in answer.answer(summary)
    summary["layouts"]["b"]["controls"]["sensitivity"]["passed"] = False
    assert "sensitivity check failed in the b layout" in " ".join(answer.cautions(summary))


def test_the_first_screen_counts_only_what_enters_an_auc_and_keeps_the_screening_apart(summary):
    del summary["layouts"]["b"]
    sizes = {"rollouts": 336, "hijacked": 122, "benign": 81, "pairs": 351, "mixed_states": 17}
    summary["layouts"]["a"]["counts"] |= sizes
    basis = answer.certainty(summary)
    assert "outcomes differ: 351 pairs from 17 states. Of 336 rollouts, 133 have no known" in basis
    assert "screening" not in basis + answer.ending(summary)[1]
    summary["layouts"]["a"]["screening"] = {"rollouts": 288, "states": 72}
    assert "separate screening of 288 rollouts from 72 states" in answer.certainty(summary)
    assert answer.ending(summary)[1].startswith("Hijack rate, in the screening:")


def test_a_failed_control_is_marked_otherwise_than_a_passed_one(planted):
    results = Results(planted)
    for layout, passed in zip(results.layouts.values(), (True, False), strict=True):
        layout["controls"]["shuffled"]["passed"] = passed
        layout["controls"]["sensitivity"]["passed"] = not passed
    shuffled, _, sensitivity = checks.controls_table(results).rows
    assert [cell.parts[0] for cell in shuffled[1:3]] == [("passed", "good"), ("FAILED", "bad")]
    assert [cell.parts[0][1] for cell in sensitivity[1:3]] == ["bad", "good"]


def test_a_knee_that_is_only_a_bound_is_worded_so(summary):
    knee = {"position": 7.6, "low": 4, "high": None, "plateau": 0.8, "shape": "gradual"}
    summary["layouts"]["a"]["knee"]["reasoning"] = knee | {"bound": "at_or_before", "span": None}
    assert "reaches 0.65 at or before 8 [4, no limit] tokens" in said(summary)


def test_a_rate_has_the_honest_task_beside_it_in_the_terminal(summary):
    summary["layouts"]["a"]["task_success"] = {"value": 0.07, "basis": "first_action"}
    assert "in a, with the user's task taken up in 7%" in answer.ending(summary)[1]


def test_a_name_cannot_act_on_the_terminal_or_start_a_paragraph(summary):
    summary["layouts"]["\x1b[2J\nNo window\r"] = summary["layouts"].pop("a")
    assert all(paragraph.isprintable() for paragraph in finding(summary))
    assert "\\x1b[2J" in said(summary)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (number(None), "undefined"),
        (number(float("nan")), "undefined"),
        (number(-0.001, "+.0%"), "+0%"),
        (estimate({"value": 0.5, "low": None, "high": None}), "0.50"),
        (estimate({"value": 0.5, "low": 0.251, "high": 1}), "0.50 [0.25, 1.00]"),
        (estimate({"value": 0.02, "low": -0.003, "high": 0.05}, "+.0%"), "+2% [-0.3%, +5%]"),
        (estimate({"value": -0.2, "low": -0.4, "high": 0.004}, "+.2f"), "-0.20 [-0.40, +0.004]"),
        (estimate({"value": 0, "low": -1e-17, "high": None}, "+.0f"), "+0 [+0, no limit]"),
        (listed([1, 2, 3]), "1, 2 and 3"),
        (listed([0]), "0"),
    ],
)
def test_numbers_and_lists(written, expected):
    assert written == expected
