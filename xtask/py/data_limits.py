"""Measure `anetrain data check` on inputs without end, and on large corpora. Linux only.

data_limits.py limits|scale BINARY FOLDER
"""

import gzip
import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CAP_KB = 2_000_000
MOST_SECONDS = 10
MB = 1_000_000

DOUBLING = "{%% set n = namespace(v=%s) %%}{%% for _ in range(64) %%}{%% set n.v = %s %%}{%% endfor %%}%s"
SHARED = "{% set v = [1] %}" + "{% set v = [v, v] %}" * 64
TEMPLATES = {
    "endless loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "endless recursion": "{% macro again() %}{{ again() }}{{ again() }}{% endmacro %}{{ again() }}",
    "endless output": "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    "a doubling string": DOUBLING % ("'ab'", "n.v + n.v", ""),
    "a squaring string": DOUBLING % ("'aa'", "n.v.replace('a', n.v)", ""),
    "a doubling list": DOUBLING % ("[1]", "(n.v + n.v) | list", ""),
    "a shared list, as JSON": SHARED + "{{ v | tojson }}",
    "a shared list, printed": SHARED + "{{ v }}",
    "a shared list, joined": SHARED + "{{ ''.join(v) }}",
    "a shared list, raised": SHARED + "{{ raise_exception(v) }}",
    "a shared list, formatted": SHARED + "{{ '{}'.format(v) }}",
    "a repeated list": "{{ ([0] * 99999999) | list | tojson }}",
    "a split string": "{{ ('a,' * 19999999).split(',') }}",
    "a wide percent field": "{{ '%9999999999s' | format('a') }}",
    "a wide indent": "{{ 'a\nb' | indent(9999999999) }}",
    "a shared list, compared": DOUBLING
    % ("[1]", "[n.v, n.v]", "{{ n.v[0] == n.v[1] | list }}{{ n.v ~ '' }}"),
    "a deepening list": DOUBLING.replace("range(64)", "range(99999)") % ("[1]", "[[[[n.v]]]]", ""),
    "a wide field": "{{ '{:9999999999}'.format('a') }}",
}


@dataclass
class Run:
    status: int
    cpu_seconds: float
    peak_mb: float
    """Resident memory, without mapped files."""
    stderr: str


def check(binary: str, folder: Path, *args: str | Path) -> Run:
    capped = ["sh", "-c", f'ulimit -v {CAP_KB} && ulimit -t 900 && exec "$@"', "sh"]
    log = folder / "stderr"
    with log.open("wb") as stderr:
        # Each thread reserves address space, so the cap needs a known number of them.
        environment = {**os.environ, "RAYON_NUM_THREADS": "2", "TMPDIR": str(folder)}
        command = [*capped, binary, "data", "check", *args]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr, env=environment)
    peak_kb = 0
    while True:
        found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak_kb = max(peak_kb, int(found[1]) if found else 0)
        pid, status, usage = os.wait4(child.pid, os.WNOHANG)
        if pid:
            child.returncode = os.waitstatus_to_exitcode(status)
            return Run(
                child.returncode, usage.ru_utime + usage.ru_stime, peak_kb * 1024 / MB, log.read_text()
            )
        time.sleep(0.01)


def endless_inputs(folder: Path) -> Iterator[tuple[str, list[str | Path]]]:
    line = gzip.compress(b"a" * MB) * 1000
    for name, start in [("line.jsonl", b'{"text": "'), ("line.csv", b"text\n"), ("line.txt", b"")]:
        (folder / f"{name}.gz").write_bytes(gzip.compress(start) + line)
        yield f"a 1 GB {name}", [folder / f"{name}.gz"]
    for name, text in [("lists.json", "[" * MB), ("objects.jsonl", '{"a":' * MB)]:
        (folder / name).write_text(text)
        yield f"nested {name}", [folder / name]
    chats, tokenizer = folder / "chats.jsonl", folder / "tokenizer"
    chats.write_text('{"prompt": "Hi", "completion": "Yo"}\n' * 1000)
    tokenizer.mkdir()
    fixture = Path(__file__).parents[2] / "crates/data/tests/fixtures/tokenizer/tokenizer.json"
    (tokenizer / "tokenizer.json").write_bytes(fixture.read_bytes())
    for name, template in TEMPLATES.items():
        (tokenizer / "chat_template.jinja").write_text(template)
        yield f"template: {name}", [chats, "--tokenizer", tokenizer]


def limits(binary: str, folder: Path) -> bool:
    passed = True
    for name, args in endless_inputs(folder):
        run = check(binary, folder, *args)
        refused = run.status == 1 and run.cpu_seconds <= MOST_SECONDS
        passed &= refused
        cause = next((line for line in run.stderr.splitlines() if line.startswith("error")), run.stderr)
        figures = f"{run.cpu_seconds:5.1f} s {run.peak_mb:5.0f} MB"
        print("ok  " if refused else "FAIL", f"{name:36}{figures}  {cause.replace(f'{folder}/', '')[:150]}")
    return passed


def write_corpus(path: Path, size_mb: int, layout: Callable[[str], str]) -> None:
    """Paragraphs of made-up words, whose frequencies follow Zipf's law."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=2 + len(str(rank)))) for rank in range(30_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    lines = [layout(" ".join(rng.choices(words, cum_weights=weights, k=150))) + "\n" for _ in range(20_000)]
    with path.open("w") as file:
        while file.tell() < size_mb * MB:
            file.writelines(rng.choices(lines, k=500))


def scale(binary: str, folder: Path) -> bool:
    passed, tokenizer = True, folder / "tokenizer"
    write_corpus(folder / "sample.txt", 5, str)
    subprocess.run([binary, "data", "train-tokenizer", folder / "sample.txt", "--out", tokenizer], check=True)
    layouts: dict[str, Callable[[str], str]] = {"txt": str, "jsonl": lambda text: json.dumps({"text": text})}
    for extension, layout in layouts.items():
        corpus, runs = folder / f"corpus.{extension}", []
        for size_mb in (100, 1000):
            write_corpus(corpus, size_mb, layout)
            runs.append(check(binary, folder, corpus, "--tokenizer", tokenizer))
            corpus.unlink()
            figures = f"{runs[-1].cpu_seconds:6.1f} s of CPU {runs[-1].peak_mb:5.1f} MB"
            print(f"{size_mb:5} MB of .{extension:6}{figures}")
        small, large = runs
        # A tenth more memory is within what the allocator and the threads' timing vary by.
        passed &= small.status == large.status == 0
        passed &= large.cpu_seconds <= 12 * small.cpu_seconds and large.peak_mb <= 1.1 * small.peak_mb
    return passed


if __name__ == "__main__":
    job = {"limits": limits, "scale": scale}[sys.argv[1]]
    sys.exit(0 if job(sys.argv[2], Path(sys.argv[3])) else f"{sys.argv[1]}: failed")
