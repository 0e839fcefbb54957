"""Starts vLLM's OpenAI server on "tpu", for this host alone. `make serve` runs this."""

import argparse
import os
import shlex
import sys
from typing import Any

# vLLM would report its use, and learn its own address by opening a socket towards a public one.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def find_folder(model: str) -> str:
    """The hub is asked only for a model that is not here whole."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    if os.path.isdir(folder := os.path.expanduser(model)):
        return folder
    wanted: dict[str, Any] = {"allow_patterns": _FILES, "ignore_patterns": ["*/*"]}
    try:
        folder = str(snapshot_download(model, local_files_only=True, **wanted))
        if {"config.json", "tokenizer_config.json"} <= set(names := os.listdir(folder)) and any(
            name.endswith(".safetensors") for name in names
        ):
            return folder
    except LocalEntryNotFoundError:
        pass
    return str(snapshot_download(model, **wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=str.strip)
    parser.add_argument("--port", required=True, type=int)
    parser.add_argument("--args", default=[], type=shlex.split, help="for `vllm serve`")
    given = parser.parse_args()
    os.environ.update(_PRIVATE)
    try:
        folder = find_folder(given.model)
    except (OSError, ValueError) as error:
        parser.error(f"{given.model!r} is neither a folder nor a model that downloads: {error}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The server never starts the device, so its engine can be forked and need not import anew.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    command += ["--served-model-name", given.model, "--host", "127.0.0.1", f"--port={given.port}"]
    os.execv(sys.executable, command + given.args)


if __name__ == "__main__":
    main()
