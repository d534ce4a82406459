"""Check a run's TensorBoard events, and its report as a browser parsed it, against the run's own logs.

display.py RUN DOM
"""

import json
import math
import sys
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TAGS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
    "train/loss_scale": "loss_scale",
    "valid/loss": "valid_loss",
    "system/tokens_per_s": "tokens_per_s",
    "system/ane_share": "ane_share",
}


def records(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def check_events(run: Path) -> None:
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0, "tensors": 0}).Reload()
    metrics = records(run / "metrics.jsonl")
    for tag, key in TAGS.items():
        logged = [record for record in metrics if key in record]
        assert logged, f"no {key} was logged"
        for event, record in zip(events.Scalars(tag), logged, strict=True):
            assert event.step == record["step"], (tag, event, record)
            assert math.isclose(event.value, record[key], rel_tol=1e-6), (tag, event, record)
    samples = records(run / "samples.jsonl")
    for number, prompt in enumerate(dict.fromkeys(sample["prompt"] for sample in samples), 1):
        tag = f"sample/{number}"
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        own = [sample for sample in samples if sample["prompt"] == prompt]
        for event, sample in zip(events.Tensors(tag), own, strict=True):
            assert event.step == sample["step"], (tag, event, sample)
            assert f"\n    {prompt}\n" in event.tensor_proto.string_val[0].decode(), (tag, event)
    print(f"TensorBoard reads {len(TAGS)} curves and {len(samples)} samples, each step once")


class Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.texts: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.append(tag)

    def handle_data(self, data: str) -> None:
        self.texts.append(data)


def check_report(run: Path, dom: Path) -> None:
    page = Page()
    page.feed(dom.read_text(encoding="utf-8"))
    assert not {"script", "img", "link", "iframe"} & set(page.tags), set(page.tags)
    assert page.tags.count("svg") == 7 and page.tags.count("polyline") == 8, "a curve is missing"
    prompts = {sample["prompt"] for sample in records(run / "samples.jsonl")}
    assert any("<script>" in prompt for prompt in prompts) and prompts <= set(page.texts), prompts
    print("Chromium finds every curve in the report, and the samples as text")


if __name__ == "__main__":
    check_events(Path(sys.argv[1]))
    check_report(Path(sys.argv[1]), Path(sys.argv[2]))
