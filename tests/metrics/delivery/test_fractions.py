import pytest


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("metrics.jsonl", "", '{{"epoch": {}, "loss": {}}}\n'), ("a.csv", "epoch,loss\n", "{},{}\n")],
)
def test_rows_with_only_a_fraction_of_an_epoch_are_numbered(node, memory, log, name, header, line):
    for rows in (1, 9):
        text = "".join(line.format((n + 1) / 4, n) for n in range(rows))
        log.with_name(name).write_text(header + text)
        with node(memory) as running:
            assert running.sync()
    assert memory.series() == [(n, n) for n in range(9)]


def test_a_run_that_began_on_whole_epochs_keeps_them_and_says_so(node, memory, log, caplog):
    with node(memory) as running:
        for epoch in (0, 0.5, 1):
            with log.open("a") as file:
                file.write(f'{{"epoch": {epoch}, "loss": 2}}\n')
            assert running.sync()
    assert memory.series() == [(0, 2), (0, 2), (1, 2)]
    assert caplog.text.count("has fractions under epoch") == 1
