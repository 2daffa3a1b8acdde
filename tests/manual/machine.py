"""What a block of the manual may need, and whether this machine has it."""

import functools
import importlib.util
import os
import shutil
import subprocess

# The names are listed, since a misspelt one would otherwise be a skip on every machine.
MODULES = {
    "bitsandbytes",
    "deep_gemm",
    "gemlite",
    "huggingface_hub",
    "humming",
    "llama_cpp",
    "matplotlib",
    "onnx",
    "onnxruntime",
    "orbitquant",
    "safetensors",
    "sglang",
    "torch",
    "torchao",
    "transformers",
    "triton",
    "vllm",
}
COMMANDS = {"clang", "cmake", "compute-sanitizer", "gdb", "hf", "jq", "lcov", "nvcc"}
BACKENDS = {"gpu": "cuda", "x86": "x86"}
NEEDS = {*MODULES, *COMMANDS, *BACKENDS, "network"}


def slow_is_wanted():
    return bool(os.environ.get("QUANTCHECK_MANUAL_SLOW"))


@functools.cache
def has(need):
    if need in MODULES:
        return importlib.util.find_spec(need) is not None
    if need in COMMANDS:
        return shutil.which(need) is not None
    if need in BACKENDS:
        command = ["quantcheck", "vectors", "--backend", BACKENDS[need], "--op", "quantize"]
        # A backend that runs and is wrong exits with 1, and must not make its blocks skips.
        return subprocess.run(command, capture_output=True).returncode != 2
    # No test downloads anything unasked.
    return slow_is_wanted()
