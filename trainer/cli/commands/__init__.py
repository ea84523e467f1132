"""One module a command. Each declares a `COMMAND`."""

NAMES = (
    "train",
    "eval",
    "predict",
    "export",
    "devices",
    "audit",
    "verify",
    "bench",
    "tune",
    "sweep",
    "compare",
    "report",
)
