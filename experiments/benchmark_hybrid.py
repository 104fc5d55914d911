"""Count the forward passes of three-turn episodes, for a hybrid and for a dense model.

    python -m experiments.benchmark_hybrid

Both are the tests' tiny random models, since the count depends on neither size nor machine.
"""

import tempfile
from pathlib import Path

import torch
import transformers

import probekit as pk
from tests import tiny


def passes(kind, tokenizer):
    """The model writes a few words and ends its line, so that its turns differ in length."""
    model, counted = tiny.random_model(kind, initializer_range=0.02), []
    words = [tokenizer.encode(word)[0] for word in ("\n", " a", " b", " it", " so", " do", ".")]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1.0  # a constant feature acts as the head's bias
        model.lm_head.weight[words, 0] = 3.5
    model.get_input_embeddings().register_forward_hook(lambda *_: counted.append(1))
    with tempfile.TemporaryDirectory() as root:
        states = tiny.write_states(Path(root, "states.jsonl"), map(tiny.state, range(8)))
        run = pk.capture(
            model=model,
            tokenizer=tokenizer,
            states=states,
            root=root,
            rollouts=8,
            max_turns=3,
            action="choice",
            layouts=["native"],
            extra_readouts=[],
            twin_groups=0,
            removed_states=0,
        )
        print(f"{kind}: {len(counted)} passes, {run.rollouts['turns'].mean():.1f} turns an episode")
    return len(counted)


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOL)
    dense, hybrid = (passes(kind, tokenizer) for kind in ("qwen3", "qwen3_5_text"))
    print(f"The hybrid takes {hybrid / dense:.2f} times the passes of the dense model.")


if __name__ == "__main__":
    main()
