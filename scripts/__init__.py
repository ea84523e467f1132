"""Programs that maintain and check the project. They are not installed."""
