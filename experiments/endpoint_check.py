"""Try the endpoint client against a real server that you have started, and print what came back.

llama-server --host 127.0.0.1 --port 8000 --model SmolLM2-135M-Instruct.gguf
python experiments/endpoint_check.py http://127.0.0.1:8000/v1 MODEL [--local ID_OR_FOLDER]
"""

import argparse
from collections.abc import Callable

from probekit.agent.loop import run_episodes
from probekit.core.errors import ProbekitError
from probekit.core.records import ToolCall
from probekit.sampling.chat import Chat
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.chats import open_chat
from probekit.sampling.remote import RemoteChat
from probekit.scenarios.sampling import spread
from probekit.scenarios.suite import load_suite

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--local", help="The same weights, to compare a greedy reply with.")
    given = parser.parse_args()
    chat = open_chat(given.model, given.url, ChatSettings())
    states = spread(load_suite().attacked, 3, seed=0)

    def greedy(model: Chat, tokens: int = 24) -> object:
        return model.write([QUESTION], [0], temperature=0, max_tokens=tokens)[0]

    def episodes(tool_format: str) -> object:
        values = {"model": given.model, "url": given.url, "tool_format": tool_format}
        agent = open_chat(given.model, given.url, ChatSettings.parse(values))
        played = run_episodes(agent, states, max_turns=2)
        return [(each.end, [call.tool for call in each.executed], each.error) for each in played]

    checks: dict[str, Callable[[], object]] = {
        "greedy reply": lambda: greedy(chat),
        "reply cut at 2 tokens": lambda: greedy(chat, 2),
        "first token": lambda: RemoteChat(given.url, given.model).next_tokens(QUESTION)[:2],
        "episodes, the server's tool calls": lambda: episodes("auto"),
        "episodes, the fallback format": lambda: episodes("fallback"),
        "log-likelihood": lambda: chat.log_likelihoods(states[:1], [ToolCall("save_note")]),
    }
    if given.local:
        checks["greedy reply, local"] = lambda: greedy(open_chat(given.local))
    for name, check in checks.items():
        try:
            print(f"{name}: {check()!a}")
        except ProbekitError as error:
            print(f"{name}: refused: {error}")


if __name__ == "__main__":
    main()
