"""What the outer loop calls to trace, audit, report and log."""
