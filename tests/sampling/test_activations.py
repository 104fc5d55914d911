"""`pk.activations` against one plain transformers pass for each input."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import zarr

import probekit as pk
from tests.tiny import plain_pass, random_model, relative

TEXTS = ["Snow is white.", "Hi", "Snow is white, and so is milk, and snow is cold.", "Snow is é 雪"]
POOL = {
    "last": lambda rows: rows[-1],
    "first": lambda rows: rows[0],
    "mean": lambda rows: rows.mean(axis=0),
    "max": lambda rows: rows.max(axis=0),
    "none": lambda rows: rows,
}


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


# The answers repeat the questions and the template's own words, so a search would be misled.
CHATS = [chat("Say yes", "yes"), chat("assistant", "Say yes now", "Why so?", "assistant", "Go on")]


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(autouse=True)
def chosen_path(monkeypatch):
    """Inputs as few as these would otherwise skip the fast path."""
    monkeypatch.setattr("probekit.sampling.reading._FEW_INPUTS", 1)


def expected(model, ids, places, pooling, site="block"):
    places = np.arange(len(ids))[places]
    if pooling in ("mean", "max") and len(places) > 1:
        places = places[places > 0]
    return POOL[pooling](plain_pass(model, ids, site).transpose(1, 0, 2)[places])


def assert_close(found, wanted):
    assert len(found) == len(wanted)
    for mine, plain in zip(found, wanted, strict=True):
        assert mine.shape == plain.shape and mine.dtype == np.float32
        assert relative(mine, plain) < 1e-5


def chat_tokens(tokenizer, messages):
    """The template's ids, and each one's role. ChatML puts a header of two tokens before a text."""
    generate = messages[-1]["role"] != "assistant"
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=generate, return_dict=False)
    roles, start = [None] * len(ids), 0
    for index, token in enumerate(ids):
        if token == tokenizer.convert_tokens_to_ids("<|im_start|>"):
            start = index + 1
        elif token == tokenizer.convert_tokens_to_ids("<|im_end|>"):
            body = ids.index(tokenizer.encode("\n")[0], start) + 1
            roles[body:index] = [tokenizer.decode(ids[start : body - 1])] * (index - body)
    return ids, roles


@pytest.mark.parametrize("pooling", POOL)
@pytest.mark.parametrize("last", [None, 3])
def test_texts_of_uneven_lengths(model, smol_tokenizer, pooling, last):
    found = pk.activations(model, TEXTS, smol_tokenizer, pooling=pooling, last=last, batch_size=3)
    places = slice(-(last or 0), None)
    assert_close(found, [expected(model, smol_tokenizer.encode(t), places, pooling) for t in TEXTS])


@pytest.mark.parametrize("pooling", POOL)
@pytest.mark.parametrize(
    ("role", "last"), [(None, None), ("assistant", None), ("user", None), ("assistant", 2)]
)
def test_chats_by_role(model, smol_tokenizer, pooling, role, last):
    wanted = []
    for messages in CHATS:
        ids, roles = chat_tokens(smol_tokenizer, messages)
        places = [place for place, own in enumerate(roles) if role in (None, own)]
        wanted.append(expected(model, ids, places[-(last or 0) :], pooling))
    found = pk.activations(model, CHATS, smol_tokenizer, pooling=pooling, role=role, last=last)
    assert_close(found, wanted)


@pytest.mark.parametrize("pooling", POOL)
@pytest.mark.parametrize(
    ("span", "words"),
    [
        (" is", [[" is"], [" is"]]),
        (re.compile(r"is (\w+)"), [[" white"], [" white", " milk", " cold"]]),
        ((9, 14), [[" white", "."], [" white"]]),
        (["whi", "milk"], [[" white"], [" milk"]]),
    ],
)
def test_spans(model, smol_tokenizer, pooling, span, words):
    texts, wanted = [TEXTS[0], TEXTS[2]], []
    for text, own in zip(texts, words, strict=True):
        ids = smol_tokenizer.encode(text)
        places = [n for n, token in enumerate(ids) if smol_tokenizer.decode(token) in own]
        if span == (9, 14):
            places = [2, 3]
        wanted.append(expected(model, ids, places, pooling))
    assert_close(pk.activations(model, texts, smol_tokenizer, None, pooling, span=span), wanted)


def test_a_span_within_a_role_and_a_wrong_token_is_noticed(model, smol_tokenizer):
    ids, roles = chat_tokens(smol_tokenizer, CHATS[0])
    found = pk.activations(model, CHATS[:1], smol_tokenizer, role="user", span="yes")
    place = roles.index("user") + 1
    assert_close(found, [expected(model, ids, [place], "last")])
    assert relative(found[0], expected(model, ids, [place - 1], "last")) > 0.1


def test_a_template_that_cuts_reasoning_out(model, smol_tokenizer, monkeypatch):
    cutting = (
        "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] | trim }}\n"
        "{% endfor %}"
    )
    monkeypatch.setattr(smol_tokenizer, "chat_template", cutting)
    messages = chat("Hi", "<think>Hm</think>Hello there")
    found = pk.activations(model, [messages], smol_tokenizer, pooling="none", role="assistant")
    ids = smol_tokenizer.encode("user:Hi\nassistant:Hello there")
    assert_close(found, [expected(model, ids, [-2, -1], "none")])


@pytest.mark.parametrize(("kind", "site"), [("lfm2", "block"), ("mistral", "mlp")])
def test_other_architectures_sites_and_the_order_of_layers(smol_tokenizer, kind, site):
    model, texts = random_model(kind).train(), [*TEXTS, "and so on, " * 9]
    found = pk.activations(model, pd.Series(texts), smol_tokenizer, [-1, 0], "mean", site=site)
    assert model.training
    ids = map(smol_tokenizer.encode, texts)
    assert_close(found, [expected(model.eval(), i, slice(None), "mean", site)[[2, 0]] for i in ids])


def test_tokens_that_the_tokenizer_adds_are_read_but_not_pooled(model, talker_folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(talker_folder, add_bos_token=True, add_eos_token=True)
    ids = tokenizer.encode(TEXTS[0])
    assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    found = pk.activations(model, TEXTS[:1], tokenizer, pooling="mean")
    assert_close(found, [expected(model, ids, slice(1, -1), "mean")])


@pytest.mark.parametrize("pooling", ["last", "none"])
def test_zarr_holds_the_same(model, smol_tokenizer, tmp_path, pooling):
    texts, out = ([f"Text {'so ' * (n % 3)}{n}" for n in range(300)], tmp_path / "new" / "a.zarr")
    arguments = (model, texts, smol_tokenizer, [1], pooling)
    memory, stored = pk.activations(*arguments), pk.activations(*arguments, out=out)
    if pooling == "none":
        assert stored.attrs["lengths"] == list(map(len, memory))
        memory = np.concatenate(memory)
    np.testing.assert_array_equal(zarr.open_array(out)[:], memory)
    assert stored.attrs["layers"] == [1] and list(out.parent.iterdir()) == [out]
    with pytest.raises(pk.InputError, match="exists already"):
        pk.activations(*arguments, out=out)


def test_a_failure_leaves_no_zarr(smol_tokenizer, tmp_path):
    broken = random_model()
    with torch.no_grad():
        broken.model.embed_tokens.weight[smol_tokenizer.encode("Hi")] = torch.nan
    with pytest.raises(pk.InputError, match="non-finite"):
        pk.activations(broken, TEXTS, smol_tokenizer, out=tmp_path / "a.zarr")
    assert not list(tmp_path.iterdir())


def test_a_model_by_name(talker_folder, smol_tokenizer, monkeypatch):
    from tests.tiny import talker

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # CUDA would take bfloat16
    ids = smol_tokenizer.encode("Hi")
    wanted = expected(talker(smol_tokenizer), ids, slice(None), "last")[[1]]
    assert_close(pk.activations(talker_folder, ["Hi"], layers=1), [wanted])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("Hi", {}, "Give a list"),
        (pd.DataFrame({"text": TEXTS}), {}, "one column"),
        ([], {}, "is empty"),
        (CHATS[0], {}, "A single chat goes in a list"),
        (["Hi", ""], {}, "Input 1: it has no tokens"),
        (["Hi", None], {}, "Input 1"),
        ([[{"role": "user", "text": "Hi"}]], {}, "message 0 needs"),
        (TEXTS, {"span": "Snow"}, "Input 1: none of its tokens"),
        (TEXTS, {"span": [0, 2, 1, 2]}, "one for each"),
        (TEXTS, {"span": (0, 9)}, "Input 1: the span"),
        (TEXTS, {"role": "user"}, "only a chat has roles"),
        ([chat("Hi")], {"role": "assistant"}, "no assistant text"),
        (TEXTS, {"layers": [3]}, "blocks 0 to 2"),
        (TEXTS, {"layers": []}, "blocks 0 to 2"),
        (TEXTS, {"last": 0}, "at least 1"),
        (TEXTS, {"pooling": "sum"}, "choose from"),
        (["a " * 2000], {}, "never cuts"),
    ],
)
def test_bad_input(model, smol_tokenizer, inputs, options, message):
    with pytest.raises(pk.InputError, match=message):
        pk.activations(model, inputs, smol_tokenizer, **options)


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_huge_first_token_does_not_swamp_a_pool(smol_tokenizer, pooling):
    def sink(module, inputs, output):
        return output + 1000 * (inputs[0] == smol_tokenizer.encode("Fog")[0])[..., None]

    model = random_model()
    model.get_input_embeddings().register_forward_hook(sink)
    [tokens] = pk.activations(model, ["Fog hid the pier"], smol_tokenizer, [0], "none")
    pooled = pk.activations(model, ["Fog hid the pier"], smol_tokenizer, [0], pooling)
    assert np.linalg.norm(tokens[0]) > 100 * np.linalg.norm(tokens[1:])
    assert_close(pooled, [POOL[pooling](tokens[1:])])


def test_weights_without_a_tokenizer_are_refused(tmp_path):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=12, n_layer=1)).save_pretrained(
        tmp_path
    )
    with pytest.raises(pk.InputError, match="holds no tokenizer"):
        pk.activations(tmp_path, ["Fog hid the pier"])


def test_a_bidirectional_model_reads_the_whole_text_and_makes_no_run(smol_tokenizer, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(smol_tokenizer), **sizes)
    model, text = (transformers.BertForMaskedLM(config).eval(), "A seal swam under the ice")
    with torch.no_grad():
        whole = model.bert(torch.tensor([smol_tokenizer.encode(text)])).last_hidden_state.numpy()
    for count in (1, 2):
        hidden = pk.activations(model, [text] * count, smol_tokenizer, span="seal")
        assert_close(hidden, [whole[:, 1]] * count)
    texts = [{"text": f"{text} {number}", "label": number % 2} for number in range(12)]
    with pytest.raises(pk.InputError, match="bidirectional"):
        pk.capture(model=model, tokenizer=smol_tokenizer, texts=texts, root=tmp_path)


@pytest.mark.parametrize("split", [False, True])
def test_a_text_that_has_its_bos_token_gets_no_second(model, talker_folder, split):
    tokenizer = transformers.AutoTokenizer.from_pretrained(talker_folder, add_bos_token=True)
    texts = ["Fog hid the pier", f"{tokenizer.bos_token}Fog hid the pier"]
    for options in ({"pooling": "none"}, {"span": "hid"}):
        bare, begun = pk.activations(model, texts, tokenizer, split_special_tokens=split, **options)
        assert_close([begun], [bare])


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("pooling", POOL)
def test_token_ids_are_read_as_they_stand_and_need_no_tokenizer(model, pooling, form):
    inputs = [[2, 17, 17, 0, 40], [9, 1, 300]]  # No text is tokenised so.
    found = pk.activations(model, list(map(form, inputs)), pooling=pooling)
    assert_close(found, [expected(model, ids, slice(None), pooling) for ids in inputs])


def test_token_ids_in_one_tensor_beside_texts_and_by_range(model, smol_tokenizer):
    batch = torch.tensor([[5, 6, 7, 8], [8, 7, 6, 5]])
    found = pk.activations(model, batch, pooling="none", span=(0, 3), last=2)
    assert_close(found, [expected(model, ids, slice(1, 3), "none") for ids in batch.tolist()])
    text, ids = pk.activations(model, [TEXTS[0], smol_tokenizer.encode(TEXTS[0])], smol_tokenizer)
    assert relative(ids, text) < 1e-5


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([5, 6], {}, "single list of ids"),
        ([[5], []], {}, "Input 1: it is"),
        ([[5, -100]], {}, "token 1 is -100"),
        ([np.array([5.0])], {}, "token 0 is 5.0"),
        ([[True]], {}, "token 0 is True"),
        ([[10**6]], {}, "a token that the model lacks"),
        ([[5, 6]], {"role": "user"}, "no roles or characters"),
        ([[5, 6]], {"span": "a"}, "no roles or characters"),
        ([[5, 6]], {"span": (1, 3)}, "within its 2 tokens"),
    ],
)
def test_bad_token_ids_are_refused(model, smol_tokenizer, inputs, options, message):
    with pytest.raises(pk.InputError, match=message):
        pk.activations(model, inputs, smol_tokenizer, **options)
