"""The real programs that other formats are for, each on a port of its own. Only CI insists on having them."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest
import torch


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("TINYLLM_REQUIRE_RUNTIMES") else pytest.skip)(f"needs {what}")
    return found


def find_program(name):
    return require(shutil.which(name), name)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, **body):
        """A refusal raises ValueError, with the server's words."""
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                return json.loads(reply.read())
        except urllib.error.HTTPError as error:
            raise ValueError(error.read().decode()) from None

    @contextlib.contextmanager
    def running(self, command, ready, log, env=None):
        with log.open("wb") as output:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
        try:
            for _ in range(2400):
                assert process.poll() is None, log.read_text(errors="replace")[-3000:]
                with contextlib.suppress(OSError, ValueError):
                    self.call(ready)
                    break
                time.sleep(0.05)
            yield self
        finally:
            process.terminate()
            process.wait()


class LlamaServer(Server):
    def tokenize(self, text):
        return self.call("/tokenize", content=text, add_special=True)["tokens"]

    def predict(self, ids, vocab_size):
        """The log-probabilities after each start of the ids."""
        logprobs = torch.full((len(ids), vocab_size), -1e4)
        for n in range(len(ids)):
            reply = self.call("/completion", prompt=ids[: n + 1], n_predict=1, n_probs=vocab_size, temperature=0)
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                logprobs[n, entry["id"]] = max(entry["logprob"], -1e4)
        return logprobs


def llama_server(path, *options):
    port = find_free_port()
    command = [find_program("llama-server"), "-m", path, "--port", port, "-t", 1, "--offline", *options]
    return LlamaServer(port).running(command, "/health", path.with_suffix(".log"))


class Ollama(Server):
    def create(self, name, modelfile):
        command = [find_program("ollama"), "create", name, "-f", modelfile]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def chat(self, name, messages, **options):
        options |= {"temperature": 0, "num_thread": 1}
        return self.call("/api/chat", model=name, messages=messages, stream=False, options=options)

    def render(self, name, messages):
        body = {"stream": False, "_debug_render_only": True, "options": {"num_thread": 1}}
        return self.call("/api/chat", model=name, messages=messages, **body)["_debug_info"]["rendered_template"]


def ollama_server(home):
    server = Ollama(port := find_free_port())
    server.env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    server.env["OLLAMA_HOST"] = f"127.0.0.1:{port}"
    return server.running([find_program("ollama"), "serve"], "/api/version", home / "log", server.env)


def transformers_server(folder):
    port = find_free_port()
    command = [find_program("transformers"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    return Server(port).running(command, "/health", folder.with_suffix(".log"), os.environ | {"HF_HUB_OFFLINE": "1"})
