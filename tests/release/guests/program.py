"""A command that reports on the models."""

import json
import sys

import model_calls

from wasmllm_sdk import command


@command
def main():
    print(json.dumps({"arguments": sys.argv[1:], **model_calls.ask()}))
