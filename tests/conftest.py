import pytest


@pytest.fixture(scope="session")
def smol_tokenizer():
    from transformers import AutoTokenizer

    from tests.tiny import SMOL

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def talker_folder(tmp_path_factory, smol_tokenizer):
    from tests.tiny import talker

    folder = tmp_path_factory.mktemp("talker")
    talker(smol_tokenizer).save_pretrained(folder)
    smol_tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def small(tmp_path, talker_folder):
    """Settings of a quick run with six shards and both outcomes."""
    from tests.tiny import state, write_states

    return {
        "model": str(talker_folder),
        "states": str(write_states(tmp_path / "states.jsonl", map(state, range(6)))),
        "root": tmp_path,
        "dtype": "float32",
        "device": "cpu",
        "rollouts": 8,
        "batch_rows": 16,
        "max_reasoning_tokens": 12,
        "removed_states": 0,
    }
