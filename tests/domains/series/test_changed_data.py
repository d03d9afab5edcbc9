BRIEF = (
    "tracker=none",
    "trainer.batch_size=4",
    "trainer.device=cpu",
    "trainer.duration=2steps",
    "eval.every=null",
)


def test_a_sweep_is_not_extended_on_other_data(launcher):
    table = launcher.cwd / "rows.csv"
    table.write_text("step,x\n" + "".join(f"{n},{n % 7}\n" for n in range(200)))
    sweep = ("-m", "task=forecasting", "dataset=timeseries", "dataset.path=rows.csv", *BRIEF)
    sweep += ("dataset.lookback=8", "dataset.horizon=2", "model=nlinear", "output_dir=sweep")
    launcher(*sweep, "seed=0,1")
    table.write_text(table.read_text() + "200,3\n")
    assert str(table) in launcher.refused(*sweep, "seed=2,3")
    assert len(list(launcher.cwd.glob("sweep/*/run.json"))) == 2
