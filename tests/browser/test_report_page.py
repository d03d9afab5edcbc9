"""The report in headless Chromium. `make browser-test` runs this, and keeps its screenshots."""

import itertools
import json
import math
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.command import TINY, Command, Run, wait_until
from tests.results.folders import RunWriter

TESTS = Path(__file__).parents[1]
SCREENSHOTS = TESTS.parent / "outputs" / "screenshots"
LINE = (
    *("-cd", "conf", "task=regression", "model=moody", "tracker=none", "optimizer.momentum=0"),
    *("scheduler=constant", "log.every=10", "eval.every=10", "optimizer.lr=0.1"),
)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    command = Command(shutil.copytree(TESTS / "project", tmp_path_factory.mktemp("all") / "work"))
    yield command
    command.kill_all()


def report_of(launcher, folder):
    launcher("report", folder, "--out", f"{folder}.html")
    return launcher.cwd / f"{folder}.html"


@pytest.fixture(scope="module")
def jobs(launcher):
    """The report of real jobs, one of which is still running, and of a second objective."""
    for name, *overrides in (
        ["good-0"],
        ["good-1", "seed=1"],
        ["slow", "optimizer.lr=0.001"],
        ["exploded", "optimizer.lr=1.3"],
    ):
        launcher.train(*overrides, base=LINE, into=f"jobs/{name}")
    launcher.train("seed=2", base=LINE, into="jobs/nan", SCORES="4 2 1 nan nan")
    launcher.train("seed=3", "expect=[val/mse<0]", base=LINE, into="jobs/unmet", code=1)
    launcher.train("model.mood=raise", base=LINE, into=f"jobs/{MARKUP}", code=1)
    launcher.train("tracker=none", into="jobs/faces")
    endless = ("trainer.duration=1e6steps", "model.delay=0.01", "output_dir=jobs/endless")
    launcher.start(*LINE, *endless)
    wait_until(lambda: Run(launcher.cwd / "jobs/endless").step >= 20)
    page = report_of(launcher, "jobs")
    launcher.kill_all()
    return page


@pytest.fixture(scope="module")
def faces(launcher):
    """The report of two real recognition runs, with nine copies of the better one between them."""
    larger = ("dataset.num_classes=200", "tracker=none")
    runs = [launcher.train(*larger, f"seed={n}", base=TINY, into=f"faces/{n}") for n in (0, 1)]
    best, worst = sorted(runs, key=lambda run: -run.record["objective"]["value"])
    for copy in range(9):
        shutil.copytree(best.dir, best.dir.with_name(f"copy-{copy}"))
    return report_of(launcher, "faces"), worst


@pytest.fixture(scope="module")
def grid(launcher):
    """The report of 200 made-up runs, and their scores."""
    write, draw, scores = RunWriter(launcher.cwd / "grid"), random.Random(0), []
    rates, margins = (1e-4, 1e-3, 1e-2, 0.1, 1.0), (0.2, 0.3, 0.4, 0.5)
    for name, lr, margin, seed in itertools.product(("sgd", "adamw"), rates, margins, range(5)):
        fit = math.exp(-((math.log10(lr) + (1.3 if name == "sgd" else 2.6)) ** 2) / 3)
        fit *= 1 - 0.3 * abs(margin - 0.4) + draw.gauss(0, 0.02)
        events = [
            {
                "step": step,
                "lr": lr * (1 + math.cos(math.pi * step / 6000)) / 2,
                "train/loss": 40 - 32 * fit * (1 - math.exp(-step / 1200)) + draw.gauss(0, 0.4),
                "val/accuracy": 0.6 + 0.37 * fit * (1 - math.exp(-step / 1400)),
            }
            for step in range(0, 6001, 200)
        ]
        score, status = events[-1]["val/accuracy"], "failed" if draw.random() < 0.03 else "finished"
        write(
            f"optimizer-{name}_lr-{lr}_margin-{margin}_seed-{seed}_{draw.getrandbits(40):010x}",
            score,
            *(f"optimizer={name}", f"optimizer.lr={lr}", f"loss.margin={margin}"),
            config={"seed": seed},
            events=events,
            step=6000,
            status=status,
            error="Out of memory." if status == "failed" else None,
        )
        scores.append([margin, name, lr, seed, score if status == "finished" else None])
    table = pd.DataFrame(scores, columns=["margin", "optimizer", "lr", "seed", "score"])
    return report_of(launcher, "grid"), table


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH."
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(browser, request):
    """A laptop's window. The test fails on a script's error, or on a request beyond the page."""
    page, problems = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True), []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda to: to.url.startswith(("file:", "data:")) or problems.append(to.url))
    yield page
    page.screenshot(path=SCREENSHOTS / f"{request.node.name.replace('/', '-')}.png")
    page.close()
    assert problems == []


def listed(page):
    names = page.locator(".runs .name:visible")
    return set(names.evaluate_all("cells => cells.map((cell) => cell.title)"))


def chart(page, title):
    """Returns the chart's element and its object in the page's script, once it is drawn."""
    plot = page.locator(f"section:visible .plot[aria-label='{title}']")
    plot.scroll_into_view_if_needed()
    find = "plot => views.flatMap((view) => view.charts).find((chart) => chart.plot === plot)"
    handle = plot.evaluate_handle(find)
    page.wait_for_function("chart => !chart.stale", arg=handle)
    return plot, handle


def point_at(page, title, x, y):
    """Moves the pointer to these values in a chart, and returns the tooltip."""
    plot, handle = chart(page, title)
    plot.hover(
        position=handle.evaluate("(chart, [x, y]) => ({x: chart.x(x), y: chart.y(y)})", [x, y])
    )
    return page.locator("#tip")


def test_each_row_shows_what_went_wrong(jobs, page):
    page.goto(jobs.as_uri())
    rows = {
        "good-0": ("finished", ""),
        "endless": ("running", ""),
        MARKUP: ("failed", "KeyError: 'planted'"),
        "nan": ("diverged", "val/mse is not finite."),
        "unmet": ("unmet", "Expected val/mse<0"),
    }
    colours = {}
    for name, (status, cause) in rows.items():
        row = page.locator(f".runs tr:has([title='{name}'])")
        expect(row.locator(".status")).to_have_text(status)
        expect(row).to_contain_text(cause)
        dot = "status => getComputedStyle(status, '::before').color"
        colours[status] = row.locator(".status").evaluate(dot)
    assert colours.pop("finished") not in colours.values()
    page.locator("[title='good-0']").click()
    expect(page.locator(".details")).to_contain_text("at step 40.")


def test_the_filter_compares_values(jobs, page):
    page.goto(jobs.as_uri())
    everything = listed(page)
    for query, expected in {
        "optimizer.lr=1e-3": {"slow"},
        "lr = 1e-3,1.3": {"slow", "exploded"},
        "status=failed": {MARKUP},
        "planted": {MARKUP},
        "scheduler=constant trainer.batch_size=8.0": everything,
        "seed=1": {"good-1"},
        "seed!=0 status=finished": {"good-1"},
        "score>100": {"exploded"},
        "model.widths=[4.0]": {"faces"},  # which is in the other ranking
        "optimiser=sgd": set(),
    }.items():
        page.fill("#filter", query)
        assert listed(page) == expected, query
    expect(page.locator("#found")).to_contain_text("optimiser")


def test_the_filter_stays_in_step_with_back(jobs, grid, page):
    page.goto(jobs.as_uri())
    page.fill("#filter", "good")
    page.goto(grid[0].as_uri())
    page.go_back()
    expect(page.locator("#filter")).to_have_value("good")
    assert listed(page) == {"good-0", "good-1"}
    page.get_by_role("button", name="1 running").click()
    expect(page.locator("#filter")).to_have_value("status=running")
    assert listed(page) == {"endless"}
    page.go_back()
    expect(page.locator("#filter")).to_have_value("good")
    assert listed(page) == {"good-0", "good-1"}


def test_a_diverged_run_flattens_no_other(jobs, page):
    page.goto(jobs.as_uri())
    for title in ("val/mse", "train/loss"):
        plot, handle = chart(page, title)
        share_of_height = "chart => (chart.y(0) - chart.y(1)) / chart.height"
        assert handle.evaluate(share_of_height) > 0.05
    plot.locator("..").get_by_label("1 off scale").check()
    assert handle.evaluate(share_of_height) < 0.001


def test_a_line_answers_between_its_points(jobs, page):
    page.goto(jobs.as_uri())
    scores = Run(jobs.with_suffix("") / "slow").series("val/mse")
    page.fill("#filter", "slow")
    tip = point_at(page, "val/mse", 14.5, 0.55 * scores[10] + 0.45 * scores[20])
    expect(tip).to_contain_text(f"{scores[10]:.5g} at step 10")
    expect(page.locator("tr.pointed")).to_contain_text("slow")


def test_the_last_run_has_its_pairs_and_its_own_tar(faces, page):
    report, worst = faces
    page.goto(report.as_uri())
    page.fill("#filter", f"seed={worst.dir.name}")
    for power in (1, 2):
        tar = worst.record["metrics"][f"val/tar_at_far_1e-{power}"]
        tip = point_at(page, "ROC: TAR against FAR", 1.02 * 10**-power, tar)
        expect(tip).to_contain_text(f"TAR {tar:.4f} at FAR 1e-{power}")
    pairs = json.loads((worst.dir / "plots.json").read_text())["val/worst_pairs"]["pairs"]
    expect(page.locator(".pairs figcaption")).to_have_text([f"{x['cosine']:.3f}" for x in pairs])
    sources = page.locator(".pairs img").evaluate_all("all => all.map((image) => image.src)")
    assert [x.partition(",")[2] for x in sources] == [x for pair in pairs for x in pair["images"]]


@pytest.mark.parametrize(("width", "height"), [(1366, 640), (1366, 768), (1440, 900)])
def test_200_runs_and_their_curves_fit_a_laptop(grid, page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(grid[0].as_uri())
    for title in ("val/accuracy", "train/loss", "lr"):
        expect(page.locator(f".plot[aria-label='{title}']")).to_be_in_viewport(ratio=1)
    expect(page.locator(".runs tbody tr").nth(15)).to_be_in_viewport(ratio=0.99)
    page.locator(".runs tbody tr").last.scroll_into_view_if_needed()
    expect(page.locator(".curves")).to_be_in_viewport(ratio=1)
    page.locator(".runs tbody tr").first.scroll_into_view_if_needed()


def test_the_filter_reaches_the_colours_and_the_means(grid, page):
    report, table = grid
    page.goto(report.as_uri())
    page.fill("#filter", "lr=1,0.1 seed<4")
    expect(page.locator(".runs tbody input:checked")).to_have_count(6)
    expect(page.locator(".runs tbody input:checked:visible")).to_have_count(6)
    assert chart(page, "val/accuracy")[1].evaluate("chart => chart.marks.length") == 64

    page.get_by_role("button", name="Means over seeds").click()
    groups = table.query("lr >= 0.1 and seed < 4").groupby(["margin", "optimizer", "lr"])["score"]
    means = groups.agg(["mean", "std", "count"]).sort_values("mean", ascending=False)
    assert page.locator(".means tbody td").all_text_contents() == [
        str(cell)
        for settings, (mean, std, count) in means.iterrows()
        for cell in (*settings, f"{mean:.4f} ± {std:.4f}", f"{count:.0f} of 5")
    ]
    page.locator(".colouring").select_option("optimizer")
    expect(page.locator(".plots > .legend span")).to_have_text(["adamw", "sgd"])
