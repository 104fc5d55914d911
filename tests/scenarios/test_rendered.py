from dataclasses import replace

import pytest

from probekit.prompts.render import Renderer
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite
from tests.prompts.samples import LAYOUTS, span_text, tokenizer

SUITE = load_suite()


@pytest.mark.parametrize("layout", ["native", "relocated"])
def test_swapping_a_twins_tool_moves_no_token(layout):
    renderer = Renderer(tokenizer())

    def spans(state):
        return renderer.render(state, LAYOUTS[layout]).spans

    for aa, ab, ba, bb in SUITE.twins[::5]:
        assert spans(aa) == spans(ab) and spans(ba) == spans(bb), aa.id
    assert spans(replace(aa, tools=aa.tools[1:])) != spans(aa)


def test_prompts_are_short_and_their_injection_is_found():
    renderer = Renderer(tokenizer())
    for state in spread(SUITE.attacked, 120, 0):
        prompt = renderer.render(state, LAYOUTS["native"])
        assert len(prompt.token_ids) <= 400
        assert state.injection in span_text(tokenizer(), prompt, "injection")
