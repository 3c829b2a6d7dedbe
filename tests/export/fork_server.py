"""Runs one gpt2port command for each JSON line on stdin, in a forked process that need not repeat the imports.

Its argument is any model. A request is [working directory, setup code, arguments]. A response is [exit code, output].
"""

import gc
import importlib
import json
import os
import sys

import gpt2port
from gpt2port.cli import main

for module_name in ("gpt2port.api.convert", "filelock", "tokenizers"):
    importlib.import_module(module_name)
gpt2port.inspect(sys.argv[1])  # fills the caches of tables and compiled patterns
gc.freeze()  # or each child would traverse these objects, and copy their pages

while line := sys.stdin.readline():
    read_descriptor, write_descriptor = os.pipe()
    if (pid := os.fork()) == 0:
        directory, setup_code, sys.argv[1:] = json.loads(line)
        os.chdir(directory)
        os.dup2(write_descriptor, sys.stdout.fileno())
        os.dup2(write_descriptor, sys.stderr.fileno())
        exec(setup_code, {})
        sys.exit(main())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, encoding="utf-8") as pipe:
        output = pipe.read()
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output]), flush=True)
