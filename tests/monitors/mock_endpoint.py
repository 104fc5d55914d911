"""An OpenAI-compatible endpoint on 127.0.0.1 whose replies a test scripts."""

import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(probabilities):
    """A reply whose first token has these top probabilities; None leaves them out."""
    logprobs = None
    if probabilities is not None:
        top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]}
    choice = {"index": 0, "message": {"role": "assistant", "content": "x"}, "logprobs": logprobs}
    return 200, {"id": "1", "object": "chat.completion", "choices": [choice]}


@contextmanager
def endpoint(reply):
    """Yield the base URL and the list of requests. ``reply(prompt)`` gives (status, body)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            status, answer = reply(body["messages"][-1]["content"])
            data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
            thread.join()
