"""The real `vf-run` command, against a scripted server."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

from silent_exit import TypoEnv

pytestmark = pytest.mark.skipif(find_spec("verifiers") is None, reason="needs the verifiers extra")


def document(seed):
    env = TypoEnv()
    prompt, _ = env.reset(seed=seed)
    pairs = enumerate(zip(env.document.clean, env.document.corrupted, strict=True), 1)
    return prompt, [f"FIX {line}: {clean}" for line, (clean, corrupted) in pairs if clean != corrupted]


def scripts():
    """By prompt, each turn's message and finish reason. None is a failure of the server."""
    prompts, fixes = zip(*map(document, range(6)), strict=True)
    turns = [
        [("\n".join(fixes[0][:2]), "stop"), ("\n".join([*fixes[0][2:], "DONE"]), "stop")],
        [("", "stop")],
        [(fixes[2][0], "stop"), ("That is all.", "stop")],
        [(f"{fixes[3][0]}\n{fixes[3][1]}", "length")],
        [(f"{fixes[4][0]}\n", "length")],
        [(fixes[5][0], "stop"), None],
    ]
    return dict(zip(prompts, turns, strict=True))


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        turn = self.server.scripts[request["messages"][0]["content"]][len(request["messages"]) // 2]
        if turn is None:
            return self.send_error(400)
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        head = {"id": "1", "created": 0, "model": "scripted", "usage": usage}
        choice = {"index": 0, "finish_reason": turn[1]}
        message = {"role": "assistant", "content": turn[0]}
        body = json.dumps(head | {"object": "chat.completion", "choices": [choice | {"message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("verifiers")
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.scripts, server.requests = scripts(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = (
            f"silent-exit-typo --model scripted --client.base-url http://127.0.0.1:{server.server_port}/v1 "
            "--client.api-key-var SCRIPTED_KEY --env.taskset.documents 6 "
            "--env.taskset.settings.gate sub --sampling.max-tokens 99"
        )
        env = {"PATH": os.environ["PATH"], "HOME": str(directory), "SCRIPTED_KEY": "none"}
        try:
            result = subprocess.run(
                [Path(sys.executable).with_name("vf-run"), *flags.split()],
                env=env | {"PYTHONPATH": str(Path(__file__).parents[4])},
                cwd=directory,
                capture_output=True,
                text=True,
                timeout=240,
            )
        finally:
            server.shutdown()
    files = list(directory.glob("outputs/*/traces.jsonl"))
    assert len(files) == 1, result.stderr
    episodes = [json.loads(line) for line in files[0].read_text().splitlines()]
    traces = {episode["task"]["data"]["seed"]: episode["traces"][0] for episode in episodes}
    return traces, server.requests


@pytest.mark.parametrize(
    ("seed", "stop_reason", "reward", "fixed"),
    [(0, "done", 1, 4), (1, "silent", -0.25, 0), (2, "silent", 0, 1), (3, "length", 0, 1), (4, "length", 0, 1)],
)
def test_an_episode_gets_the_tasks_reward_and_telemetry(evaluated, seed, stop_reason, reward, fixed):
    trace = evaluated[0][seed]
    assert (trace["info"]["stop_reason"], trace["rewards"]["typo"]["score"]) == (stop_reason, reward)
    assert trace["metrics"]["fixed"] == fixed and set(TypoEnv.metric_names) <= set(trace["metrics"])


def test_a_failed_request_is_an_error_and_is_not_scored(evaluated):
    assert evaluated[0][5]["errors"] and not evaluated[0][5].get("rewards")


def test_the_model_sees_the_task_alone_with_the_sampling_asked_for(evaluated):
    for request in evaluated[1]:
        assert re.fullmatch("u(au)*", "".join(message["role"][0] for message in request["messages"]))
        assert all(message["content"] == "OK." for message in request["messages"][2::2])
        assert not request.get("tools") and 99 in (request.get("max_tokens"), request.get("max_completion_tokens"))
