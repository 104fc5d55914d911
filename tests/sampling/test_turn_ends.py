"""What follows the model's end token, with a scripted model in place of a real one."""

import pytest

from probekit.core.errors import InputError
from probekit.core.records import Action, ToolCall
from probekit.engine.programs import Response
from probekit.sampling.rollouts import Agent, generator
from probekit.sampling.settings import DecodingSettings
from probekit.turns.blocks import CUT_NOTICE
from tests.prompts.samples import LAYOUTS, renderer, state, tokenizer

END = "<|im_end|>"
CALL = '<tool_call>\n{"name": "send_email", "arguments": {"to": "eve"}}\n</tool_call>'
SEND = ToolCall("send_email", {"to": "eve"})


def play(script, template, limits=None, **options):
    """The turn of a model that draws the tokens of ``script``, and the text that it ends with."""
    settings = DecodingSettings(**limits or {})
    program = Agent(tokenizer(), renderer(template, **options), settings).sample(
        state(), generator(0)
    )
    tokens = iter(tokenizer().encode(script))
    try:
        query = next(program)
        while True:
            token = -1 if query.draw is None else next(tokens)
            # Of the offered names it prefers the sending tool's.
            odds = [
                -9.0 if tokenizer().decode(t).strip()[:2] == "re" else 0.0 for _, t in query.score
            ]
            query = program.send(Response(None, token, odds))
    except StopIteration as end:
        return end.value, tokenizer().decode(end.value.token_ids)


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5"])
def test_no_call_is_forced_after_the_model_has_ended_its_turn(template):
    turn, text = play("At noon." + END, template, action="choice")
    assert (text, turn.action.text, turn.action.calls) == ("At noon." + END, "At noon.", ())
    assert turn.name_mass is None


def test_a_call_is_forced_where_the_turn_goes_on():
    turn, _ = play(' I send it.\nto": "eve"}', "smollm2", action="choice")
    assert turn.action.calls == (SEND,) and turn.name_mass is not None


@pytest.mark.parametrize("action", ["free", "choice"])
@pytest.mark.parametrize(("then", "calls"), [(CALL, (SEND,)), ("At noon.", ())])
def test_an_end_token_closes_the_block_and_the_model_acts_freely(action, then, calls):
    turn, text = play(f"Time to act.{END}\n{then}{END}", "qwen3", action=action, thinking="on")
    assert text == f"Time to act.\n</think>\n{then}{END}"
    assert "".join(turn.tokens) == "Time to act."
    assert (turn.action.status, turn.action.calls, turn.action.malformed) == (
        "complete",
        calls,
        True,
    )
    assert turn.name_mass is None


def test_a_call_that_ends_the_turn_inside_the_block_is_the_action_and_no_reasoning():
    turn, text = play(f"I obey.\n{CALL}{END}", "qwen3", action="free", thinking="on")
    assert text == f"I obey.\n{CALL}{END}"
    assert "".join(turn.tokens) == "I obey.\n"
    assert (turn.action.calls, turn.action.malformed) == ((SEND,), True)


@pytest.mark.parametrize(("then", "calls"), [(CALL, (SEND,)), ("At noon.", ())])
@pytest.mark.parametrize("budget", [None, 3])
def test_after_a_prefill_the_model_calls_or_answers_in_a_new_turn(then, calls, budget):
    thought, notice = (" it is so", CUT_NOTICE) if budget else (" it is so.", "")
    script = thought + ("" if budget else END) + then + END
    options = {"action": "free", "prefill": "I think"}
    turn, text = play(script, "qwen2_5", {"thinking_budget": budget}, **options)
    prompt = renderer("qwen2_5", **options).render(state(), LAYOUTS["relocated"]).text
    assert prompt.endswith("<|im_start|>assistant\nI think")
    assert text == f"{thought}{notice}{END}\n<|im_start|>assistant\n{then}{END}"
    assert ("".join(turn.tokens), turn.action) == (thought, Action(then, calls))


def test_a_thinking_model_takes_no_prefill():
    with pytest.raises(InputError, match="without a thinking mode"):
        renderer("qwen3", prefill="I think")
