"""A stand-in for an LLM's server, on loopback."""

import contextlib
import http.server
import json
import threading

KEY = "sk-never-stored"
TOKENS = 700


def completion(content, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    return 200, json.dumps({"choices": [choice], "usage": {"total_tokens": TOKENS}})


def answer(**fields):
    return completion(json.dumps({"reason": "because"} | fields))


def sensible(body, edit=None):
    """One of the edits that are on offer, or a valid formula. Its seed decides which."""
    properties, seed = body["response_format"]["json_schema"]["schema"]["properties"], body["seed"]
    if "edits" in properties:
        offered = properties["edits"]["items"]["enum"]
        return answer(edits=[edit if edit in offered else offered[seed % len(offered)]])
    prompt, number = body["messages"][0]["content"], 0.2 + seed % 1000 / 5000
    if "quantile" in prompt.partition("Known formulas:")[2]:
        return answer(formula=f"(1 + {number}) * normal_quantile(p)")
    if "kurtosis" in prompt.partition("Known formulas:")[2]:
        return answer(formula=f"1 - {number} / bits")
    return answer(formula=f"1 + {number} * depth" if "The prior now" in prompt else f"activation ** {number}")


@contextlib.contextmanager
def serving():
    """Gives each request the `reply` set on it, or what that makes of its body; for None, a trickle of spaces."""
    done = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            running.requests.append((self.path, self.headers["Authorization"], body))
            reply = running.reply(body) if callable(running.reply) else running.reply
            if reply is None:
                self.send_response(200)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    for _ in range(500):
                        self.wfile.write(b"" if done.wait(0.02) else b" ")
                return
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.reply = [], sensible
        running.options = {"llm__model": "m", "llm__base_url": f"http://127.0.0.1:{running.server_port}/v1"}
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        done.set()
        running.shutdown()
