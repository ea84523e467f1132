"""Data for the sweep presets. Run folders record these modules by name, so they cannot move."""
