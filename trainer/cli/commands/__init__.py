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
    "sweep",
    "compare",
    "report",
)
