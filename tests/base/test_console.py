from trainer.base import console


def test_a_large_figure_is_written_without_an_exponent():
    figures = map(console.rounded, (0.01234, 12.34, 99.99, 999.7, 1270.4))
    assert list(figures) == ["0.0123", "12.3", "100", "1,000", "1,270"]
    assert (console.flops(999.7e9), console.flops(2e15)) == ("1,000 GFLOP", "2,000 TFLOP")
