"""Extracts and runs the code blocks of the README and the manual."""

import json
import re
import shlex

from support.commands import run_command
from support.paths import ROOT

_LLAMA_CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}


def find_code_blocks(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def read_code_blocks(page_path, language):
    return find_code_blocks((ROOT / page_path).read_text(), language)


def write_llama_config(directory):
    (directory / "Llama-3.1-8B").mkdir()
    (directory / "Llama-3.1-8B/config.json").write_text(json.dumps(_LLAMA_CONFIG))


def run_readme_commands(daemon, markdown=None):
    """Runs the `kvkeep` commands of `markdown` (default: the README) with the daemon's CLI."""
    write_llama_config(daemon.directory)
    script = "".join(find_code_blocks(markdown or (ROOT / "README.md").read_text(), "sh"))
    commands = re.findall(r"^(?:build/bin/)?kvkeep (.*)", script, re.MULTILINE)
    assert commands
    cli_path = daemon.command[0].with_name("kvkeep")
    for command in commands:
        arguments = shlex.split(command, comments=True)
        run_command(cli_path, *arguments, cwd=daemon.directory, env=daemon.env)
