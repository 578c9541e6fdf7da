import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
RUN = [sys.executable, "-m", "cachekit", "run"]
SERVER = """
import multiprocessing, sys

def work(folder):
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for length in (40, 43):
        found = model.generate(torch.arange(3, 3 + length)[None], max_new_tokens=1, return_dict_in_generate=True)
    print(found.cache.plan.packing.key_bits)
    model.generate(torch.tensor([[3]]), max_new_tokens=1, use_cache=False)

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[1:])).start()
    child.join()
    sys.exit(10 + child.exitcode)
"""


def launched(*arguments, **environment):
    command = [*RUN, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def test_a_spawned_child_is_patched_with_every_option(tmp_path, folder):
    (script := tmp_path / "server.py").write_text(SERVER)
    options = ["--store", "10MB", "--store-dir", tmp_path / "store", "--nbits", 8, "--strict", "--log"]
    done = launched(*options, "--", sys.executable, script, folder)
    assert (done.returncode, done.stdout) == (11, "8\n") and "strict=True" in done.stderr
    assert done.stderr.count("served: 43 prompt tokens, 40 reused, 3 computed") == 1
    assert list(tmp_path.glob("store/*/*/entries/*"))


def test_a_program_that_imports_cachekit_first_is_patched_once_that_import_is_over():
    code = "from cachekit.patching import patch; print(len(patch._patches))"
    done = launched("--", *RUN, "--", sys.executable, "-c", code)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_a_process_without_transformers_imports_nothing_more_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'; print('started')")
    code = "import sitecustomize, sys; print(sitecustomize.MINE, sys.path, sorted(sys.modules))"
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    alone = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert launched(sys.executable, "-c", code, **environment).stdout == "started\n" + alone.stdout


def test_a_python_that_lacks_cachekit_says_so_and_goes_on_unless_strict(tmp_path):
    (tmp_path / "transformers/generation").mkdir(parents=True)
    for name in ("__init__", "generation/__init__", "generation/utils"):
        (tmp_path / f"transformers/{name}.py").touch()
    code = f"import sys; sys.path[0] = {str(tmp_path)!r}; sys.modules['cachekit'] = None\n"
    code += "import transformers.generation.utils"
    lenient, strict = (launched(*options, sys.executable, "-c", code) for options in ([], ["--strict"]))
    assert (lenient.returncode, strict.returncode) == (0, 1) and "runs without the patch" in lenient.stderr


def test_signals_and_the_exit_status_are_the_commands_own():
    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "--", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 7
    assert launched("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("no-such-program", 127, "no such program"),
        ("--nbits 3 -- true", 1, "8, 4 or 2"),
        ("--store lots -- true", 2, "such as 8GB"),
        ("--store-disk 1GB -- true", 1, "--store-dir"),
        ("--store-dir LICENSE/x -- true", 1, "Cannot keep"),
        ("", 2, "Missing argument"),
    ],
)
def test_a_mistake_starts_nothing(arguments, status, words):
    done = launched(*arguments.split())
    assert done.returncode == status and words in done.stderr and done.stderr.count("\n") == 1
