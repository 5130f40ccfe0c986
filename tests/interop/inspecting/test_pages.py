"""Sorted diffs, Markdown, and the HTML pages as a real browser shows them."""

import math
import shutil
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import archive, checkpoint, refuse, run, run_json
from playwright.sync_api import sync_playwright
from torch import nn

HOSTILE = "<img src=x onerror='document.title=1'>\"&amp;</svg>{0}|*"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        # No name resolves, so the browser can reach nothing.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def luminance(colour):
    channels = [int(part) / 255 for part in colour[colour.index("(") + 1 : -1].split(",")]
    return sum(weight * value**2.2 for weight, value in zip((0.2126, 0.7152, 0.0722), channels, strict=True))


def shown(browser):
    """Checks what holds for every page, in both schemes, and returns it."""
    assert Path("page.html").stat().st_size < 300_000
    for scheme in ("light", "dark"):
        page = browser.new_page(color_scheme=scheme, viewport={"width": 1000, "height": 800})
        requests = []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto(Path("page.html").resolve().as_uri())
        assert len(requests) == 1 and page.locator("script, img, a, link").count() == 0
        paper, ink = map(
            luminance, page.evaluate("(s => [s.backgroundColor, s.color])(getComputedStyle(document.body))")
        )
        assert (paper > 0.8 > 0.05 > ink) if scheme == "light" else (ink > 0.7 > 0.05 > paper)
        assert page.evaluate("document.documentElement.scrollWidth") <= 1000
        assert page.evaluate("document.documentElement.scrollHeight") < 2000
        cut_off = """marks => marks.filter(mark => {
            const own = mark.getBoundingClientRect(), frame = mark.ownerSVGElement.getBoundingClientRect();
            return own.left < frame.left - 1 || own.right > frame.right + 1 || own.bottom > frame.bottom + 1;
        }).map(mark => mark.outerHTML)"""
        assert page.locator("svg text, svg rect").evaluate_all(cut_off) == []
    return page


def tips(page, style):
    return page.locator(f"rect.{style} > title").all_text_contents()


def column(page):
    return page.locator("table").first.locator("td:first-child").all_inner_texts()


def test_sorting_and_markdown():
    old = {"b": torch.ones(4), "a|*": torch.full((9,), 100.0), "gone": torch.ones(1), "c": torch.ones(2)}
    new = {"b": torch.tensor([1.0, 1, 1, 3]), "a|*": old["a|*"] + 5, "c": torch.tensor([1.1, 1.1])}
    line = f"diff {checkpoint(old, 'old')} {checkpoint(new)}"
    for key, names in {
        "change": "gone b c a|*",
        "max_error": "gone a|* b c",
        "changed-elements": "gone a|* c b",
        "name": "a|* b c gone",
    }.items():
        assert [tensor["name"] for tensor in run_json(f"{line} --sort {key}", 1)["tensors"]] == names.split()
    refuse(f"{line} --sort size", "changed_elements")
    refuse(f"{line} --html old", "would replace")
    summary = run(f"{line} --markdown", 1).stdout
    assert summary.startswith("**different: 4 of 4") and summary.index("| b |") < summary.index(r"| a\|\* |")
    many = {f"t{i}": torch.full((1,), i + 1.0) for i in range(500)}
    line = f"diff {checkpoint(many, 'old')} {checkpoint({name: t + 1 for name, t in many.items()})}"
    summary = run(f"{line} --markdown", 1).stdout
    assert "| t0 |" in summary and "480 more" in summary and summary.count("\n") < 30


def test_one_bad_tensor_stands_out_among_100000(browser):
    values = torch.randn(100_000, 4)
    names = [f"layers.{i // 100}.experts.{i % 100 // 2}.{'up' if i % 2 else 'down'}.weight" for i in range(100_000)]
    moved = values * 1.001
    moved[77_777] *= -1
    old, new = (checkpoint(dict(zip(names, v, strict=True)), path) for v, path in ((values, "old"), (moved, "new")))
    run(f"diff {old} {new} --html page.html", 1)
    page = shown(browser)
    assert "100,000 of 100,000" in page.inner_text("h1") and column(page)[0] == names[77_777]
    assert [tip.split(":")[0] for tip in tips(page, "h5")] == [names[77_777]]
    run(f"inspect {new} --stats --html page.html")
    assert "all finite" in shown(browser).inner_text("h1")


def test_names_stay_text_and_faults_lead(browser):
    old = {HOSTILE: torch.ones(4), "W" * 300: torch.ones(3), "ids": torch.arange(3), "none": torch.ones(0)}
    new = old | {HOSTILE: torch.tensor([1, math.nan, 2, math.inf]), "W" * 300: torch.zeros(3), "重" * 99: torch.ones(1)}
    pt2kit.diff(old, new, html="page.html")
    page = shown(browser)
    assert column(page) == [HOSTILE, "W" * 300] and tips(page, "bad") == [f"{HOSTILE}: NaN"]
    assert "added: " + "重" * 99 in page.inner_text("ul")
    run(f"inspect {checkpoint(new)} --stats --html page.html")
    page = shown(browser)
    assert "NaNs or infinities in 1" in page.inner_text("h1") and column(page)[0] == HOSTILE


def test_a_run_names_its_first_divergence(browser):
    model = archive(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), args=(torch.randn(2, 8),))
    delta = checkpoint({"4.weight": model[4].weight.t()}, "<b>")
    run(f"run in.pt2 --delta '{delta}' --against in.pt2 --html page.html", 1)
    page = shown(browser)
    assert page.inner_text("h1").endswith("divergence is in 4") and "+ <b>" in page.title()
    assert [tip.split(":")[0] for tip in tips(page, "bad")] == column(page) == ["4", "5", "the model itself"]
    run("run in.pt2 --html page.html")
    assert shown(browser).inner_text("h1").startswith("Passed")
