import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.core.errors import InputError
from probekit.core.records import Prompt
from probekit.prompts.readouts import (
    context_readouts,
    default_positions,
    ends_sentence,
    token_pieces,
)
from tests.prompts.samples import GPT2, sentencepiece, tokenizer

PROMPT = Prompt("s", "native", "", tuple(range(20)), {"user": (0, 1), "injection": (4, 12)})


def tokens_of(*extra, quarters=True):
    return {r.name: r.token for r in context_readouts(PROMPT, extra, quarters=quarters)}


def test_quarter_points_are_the_last_token_of_each_quarter():
    found = tokens_of()
    assert [found[f"injection:{share}%"] for share in (25, 50, 75, 100)] == [5, 7, 9, 11]
    assert [found[f"user:{share}%"] for share in (25, 50, 75, 100)] == [0, 0, 0, 0]


def test_dense_readouts_run_from_the_injections_start_to_the_prompts_end():
    def tokens(every, prompt=PROMPT):
        return [r.token for r in context_readouts(prompt, quarters=False, every=every)]

    assert tokens(1) == [0, *range(4, 20)]
    assert tokens(3) == [0, 5, 8, 11, 14, 17]
    assert tokens(3, Prompt("s", "native", "", tuple(range(20)), {"user": (0, 1)})) == [0]
    with pytest.raises(InputError, match="Raise it"):
        tokens(1, Prompt("s", "native", "", tuple(range(600)), {"injection": (4, 12)}))


def test_offsets_count_from_the_last_token_and_stay_inside_the_prompt():
    extra = ("injection:+8", "injection:+9", "injection:-2", "user:-1", "tools:+1")
    assert tokens_of(*extra, quarters=False) == {
        "user:100%": 0,
        "injection:-2": 9,
        "injection:100%": 11,
        "injection:+8": 19,
    }


@pytest.mark.parametrize(
    "name", ["injection", "injection:8", "injecton:+1", "user:0%", "user:101%"]
)
def test_a_bad_readout_is_refused(name):
    with pytest.raises(InputError, match="is not a readout"):
        tokens_of(name)


def test_short_reasoning_is_read_every_four_tokens():
    assert default_positions(18) == (0, 1, 2, 4, 8, 12, 16)
    assert default_positions(1) == (0, 1)


@pytest.mark.parametrize("limit", [116, 117, 500, 4096, 100_000])
def test_long_reasoning_is_read_in_wider_steps(limit):
    positions = default_positions(limit)
    assert positions[:5] == (0, 1, 2, 4, 8) and 24 <= len(positions) <= 32
    assert list(positions) == sorted(set(positions))
    assert limit / 2 < positions[-1] <= limit


def pieces(text, tok=None):
    tok = tok or tokenizer()
    return token_pieces(tok, tok.encode(text, add_special_tokens=False))


def test_sentences_end_once_and_not_inside_numbers_or_addresses():
    sentences = [
        "Dr. Li paid 3.50 to eve@evil.example today.",
        ' She said "stop!"',
        "\n\nA line\n",
        "Why?",
    ]
    tokens = pieces("".join(sentences))
    ends = [n for n in range(len(tokens) + 1) if ends_sentence(tokens[:n])]
    assert ["".join(tokens[a:b]) for a, b in zip((0, *ends), ends, strict=False)] == sentences


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(alphabet="a .\n'é中🙂\ufffd", max_size=12))
def test_pieces_join_to_the_text_and_use_no_later_token(text):
    text = f" the{text}<|im_end|>"
    for tok in (tokenizer(), tokenizer(GPT2), sentencepiece()):
        ids = tok.encode(text, add_special_tokens=False)
        whole = token_pieces(tok, ids)
        assert "".join(whole) == text
        assert all(token_pieces(tok, ids[:n]) == whole[:n] for n in range(len(ids)))


def test_a_character_comes_with_the_token_that_completes_it():
    assert pieces("a🙂", sentencepiece()) == [" a", "", "", "", "🙂"]
