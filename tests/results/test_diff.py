from tests.results.folders import words


def test_diff_shows_settings_results_and_environment_that_differ(write_run, command):
    a = write_run("a", 0.5, provenance={"versions": {"torch": "2.11", "numpy": "2"}})
    b = write_run(
        "b", 0.75, "optimizer=adamw", provenance={"versions": {"torch": "2.12", "numpy": "2"}}
    )
    _, settings, results, environment = map(words, command("diff", a, b).split("\n\n"))
    assert ["optimizer", "sgd", "adamw"] in settings
    assert ["optimizer.lr", "0.01", "0.001"] in settings
    assert ["optimizer.momentum", "0.9", "-"] in settings
    assert all(line[0].startswith("optimizer") for line in settings[1:])
    assert results[1:] == [
        ["objective.value", "0.5", "0.75", "+0.25"],
        ["val/accuracy", "0.5", "0.75", "+0.25"],
    ]
    assert environment[1:] == [["versions.torch", "2.11", "2.12"]]


def test_rounding_hides_no_difference(write_run, command):
    out = command("diff", write_run("a", 0.1), write_run("b", 0.100000001))
    assert "No difference in settings." in out
    assert ["val/accuracy", "0.1", "0.100000001", "+1e-09"] in words(out)


def test_a_failure_is_shown_with_its_cause(write_run, command):
    out = command("diff", write_run("a", 0.1), write_run("b", None, status="failed", error="Why."))
    assert ["status", "finished", "failed"] in words(out)
    assert "Why." in out


def test_what_is_not_a_whole_run_is_refused(write_run, command):
    a, b = write_run("a", 0.5), write_run("b", 0.5)
    assert "launcher runs DIR" in command("diff", a, write_run.root, code=2)
    (b / "config.yaml").unlink()
    assert str(b / "config.yaml") in command("diff", a, b, code=2)
    (b / "run.json").write_text("{")
    assert f"{b}: run.json can't be read" in command("diff", a, b, code=2)
