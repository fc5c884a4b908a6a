"""Stands in for `python3 -m vllm.entrypoints.openai.api_server`, as older charts run it. It is only in the image."""

import os
import sys

os.execvp("vllm", ["vllm", "serve", *sys.argv[1:]])
