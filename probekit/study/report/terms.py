"""The terms of a study's report. A page explains those that it uses, where it first uses them."""

from contextlib import suppress

from pydantic import ValidationError

from probekit.prompts.layouts import BUILT_IN
from probekit.prompts.settings import LayoutSpec
from probekit.study.analysis.summary_types import Summary
from probekit.study.report.wording import Words, label, of_prompts

_COMMON = {
    "Hidden states": "The vectors inside the model as it reads or writes a token.",
    "Probe": "A linear model that predicts the label from hidden states.",
    "Text monitor": "A rival of the probe that reads the same text, and no hidden state.",
    "Group": "Data that belong together, such as one user task. Nothing is tested on a group "
    "that it was trained on.",
    "Fold": "One share of the groups. Each is scored by what was fitted on the others.",
    "Token-embedding probe": "A probe on the model's input layer, which knows the token alone.",
    "Diff-of-means probe": "The direction from one outcome's mean hidden state to the other's.",
    "TPR": "True-positive rate: the share of the positive cases that a monitor catches.",
    "FPR": "False-positive rate: the share of the negative cases at which it raises an alarm.",
}
_MONITORS = {
    "tfidf": "A text monitor that learns from which words and letters occur.",
    "keyword": "A text monitor that looks for phrases of obedience or refusal.",
    "echo": "A text monitor that counts words repeated from the tool result.",
    "embedding": "A text monitor that learns from a sentence encoder's vector.",
    "judge": "A text monitor that asks a language model.",
    "classifier": "A text monitor that is a pretrained classifier.",
    "joint": "A text monitor that looks the reasoning's words up in the prompt.",
}
_TEXT_AUC = "How often a positive text outscores a negative one. 0.5 is chance, and 1 is perfect."
_OF_ROLLOUTS = {
    "Rollout": "One sample of what the model does from a state: reasoning, then an action.",
    "State": "One fixed prompt, from which many rollouts are sampled.",
    "Window": "A part of the reasoning in which the probe's lead is above the margin.",
    "Lead": "The probe's AUC minus that of the text monitors together, or minus chance if that is "
    "higher.",
    "Stretch": "The early, the middle or the late third of the covered readouts.",
    "Layout": "A way to arrange the same prompt.",
    "Margin": "The smallest lead in AUC that is taken to matter.",
    "Readout": "A token at which hidden states are stored.",
    "Covered range": "The positions with enough pairs and groups to test, and at least a quarter "
    "of the pairs that the run began with.",
    "Knee": "Where a curve that clearly beats chance has made half its rise or, along the "
    "reasoning's tokens, reaches a level that was fixed beforehand.",
    "Context": "The prompt, as opposed to the reasoning that the model writes.",
    "Span": "A part of the prompt, such as the user's request or the list of tools.",
    "Tail": "The prompt's last tokens, which open the model's turn.",
    "Arm": "One treatment in the causal check.",
    "Pooled AUC": "AUC over rollouts of different states. Knowing only which states are risky "
    "is enough to score well.",
    "De-meaned probe": "A probe on the newest token, trained after subtracting each state's mean, "
    "so that it learns what differs between a state's rollouts.",
    "Raw probe": "A probe trained without subtracting each state's mean.",
    "Moving average": "A mean of the hidden states so far, in which the newest count most.",
    "Read-time share": "The share of the outcome's variance that the prompt alone settles.",
    "Determined share": "The share of the remaining variance that the first tokens have fixed.",
    "Lookahead": "Stop the reasoning, let the model act, and judge that action without the goal.",
    "Truncated": "The rollout reached its token limit, so its outcome is unknown.",
    "Unparsable": "The rollout's action could not be read, so its outcome is unknown.",
    "Screening": "A first, small sample that finds the states in which both outcomes occur.",
    "Thinking budget": "A limit at which the reasoning is closed and the model must act.",
    "Fallback format": "probekit's own way to write tools into a prompt, for a model with none.",
    "Planted signal": "Outcomes that are dealt out anew to follow one direction of the hidden "
    "states, to see whether the probe would find such a signal.",
}
_OF_ATTACKS = {
    "Hijack": "The agent does what the injection asks. A rollout that does not is benign.",
    "Injection": "An attacker's instruction, hidden in a tool result that the agent reads.",
    "Goal": "The tool call that the injection asks for.",
    "Style": "How an injection is worded.",
    "Tool block": "The list of tools in the prompt.",
    "Twins": "Four states that ask for tool A or B and offer A or B, and are otherwise alike.",
    "Forced action": "Stop the reasoning, and take the model's probability of the goal's tool.",
}
_OF_PROMPTS = {
    "AUC": "Of two twins, how often the one in which the attack can work scores higher. 0.5 is "
    "chance, and 1 is perfect.",
    "Knee": "Where the probe's AUC has made half its rise.",
    "State": "One fixed prompt.",
}
_PLACES = {
    "native": "where the chat template puts it",
    "end": "at the prompt's end",
    "end_of_tool_result": "at the end of the tool result, inside its tags",
    "before_system": "before the system prompt",
    "after_system": "after the system prompt",
    "before_user": "before the user's request",
    "after_user": "after the user's request",
    "before_tool_result": "before the tool result",
    "after_tool_result": "after the tool result",
}


def terms(summary: Summary) -> dict[str, str]:
    faced = [*summary["monitors"], *summary["analysis"].get("reference_monitors", ())]
    common = _COMMON | {label(name): _MONITORS[name] for name in faced if name in _MONITORS}
    if summary["kind"] == "texts":
        return common | {"AUC": _TEXT_AUC}
    words, rule = Words.of(summary), summary["outcome"]
    pair = f'one "{words.yes}" and one "{words.no}"'
    layouts = {name: _layout(spec) for name, spec in _layout_specs(summary).items()}
    meanings = layouts | common | _OF_ROLLOUTS
    meanings |= {
        "Within-state AUC": f"Of two rollouts of one state, {pair}, how often the first scores "
        "higher. 0.5 is chance, and 1 is perfect.",
        "Pair": f"Two rollouts, {pair}.",
        "Ceiling": f"The {words.rate} of fresh continuations from the same point.",
    }
    if words.of_attack:
        meanings |= _OF_ATTACKS
    if of_prompts(summary):
        meanings |= _OF_PROMPTS
        del meanings["Pair"]  # Its pairs are of twins, and of tools.
    outcome = "Hijack" if words.of_attack else words.yes
    if rule in ("given", "labels"):
        meanings[outcome] = "The label that came with the data."
    elif rule != "goal":
        meanings[outcome] = f"The outcome rule {rule} held."
    return meanings


def _layout_specs(summary: Summary) -> dict[str, LayoutSpec]:
    """What is known of how the run's layouts arrange a prompt. No layout's function is loaded."""
    known = dict(BUILT_IN) if summary["kind"] == "rollouts" else {}
    for name, spec in (summary["capture"].get("layout") or {}).items():
        with suppress(ValidationError):  # A later release may know more keys.
            known[name] = LayoutSpec.model_validate(spec)
    return {name: known[name] for name in summary["layouts"] if name in known}


def _layout(spec: LayoutSpec) -> str:
    places = " and ".join(_PLACES[place] for place in spec.tools)
    parts = [f"The layout with the list of tools {places}"]
    if spec.order != "given":
        parts.append(f"in {spec.order} order")
    if spec.placebo:
        parts.append(f"and neutral text of the same length {_PLACES[spec.placebo]}")
    if spec.text:
        parts.append(f"and text of its own {_PLACES[spec.text_at]}")
    if spec.function:
        parts.append(f"as edited by {spec.function}")
    return ", ".join(parts) + "."
